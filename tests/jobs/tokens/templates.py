"""Real tokenizers with chat templates in nine styles, and the known turns of any conversation under them.

Each style is written twice: as Jinja, which the tokenizer renders, and as a Python layout, which knows where every
turn lies. `encode` checks that both give one text and maps characters to tokens, so its answer never depends on
searching for markers.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from tokenizers import AddedToken, Tokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.jobs.tokens.chat_jinja import JINJA, QWEN_SYSTEM

IGNORE = -100
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Turn:
    role: str  # as in the conversation: "assistant" where Gemma writes "model", "tool" where Qwen writes "user"
    header: int  # first token of the role's header
    start: int  # content is ids[start:end]; a reply's content includes its reasoning and tool calls
    end: int
    terminator: int | None  # position of the special token that closes the turn


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: list[int]
    turns: list[Turn]
    labels: list[int]  # aligned with ids; only replies and the tokens that stop them are trained


@dataclass(frozen=True)
class _Piece:
    """One turn's text, in the order of these fields."""

    role: str
    header: str
    content: str
    gap: str = ""
    terminator: str = ""
    after: str = ""


# A layout yields turns, and bare strings for text that belongs to none.
_Layout = Iterator[_Piece | str]


def _calls(message) -> list[str]:
    return [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]


def _chatml(messages) -> _Layout:
    for m in messages:
        yield _Piece(m["role"], f"<|im_start|>{m['role']}\n", m["content"], "", "<|im_end|>", "\n")


def _qwen(messages) -> _Layout:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": QWEN_SYSTEM}, *messages]
    roles = [m["role"] for m in messages] + [None]
    for i, m in enumerate(messages):
        role, text = m["role"], m["content"]
        if role == "tool":
            # Neighbouring results share one user turn.
            header = ("" if roles[i - 1] == "tool" else "<|im_start|>user") + "\n<tool_response>\n"
            close = () if roles[i + 1] == "tool" else ("<|im_end|>", "\n")
            yield _Piece(role, header, text, "\n</tool_response>", *close)
        elif role in ("system", "user", "assistant"):
            calls = [f"<tool_call>\n{call}\n</tool_call>" for call in _calls(m)]
            text = "\n".join(([text] if text else []) + calls)
            if role == "assistant" and roles[i + 1] is None:
                text = f"<think>\n{m.get('reasoning_content', '')}\n</think>\n\n{text}"
            yield _Piece(role, f"<|im_start|>{role}\n", text, "", "<|im_end|>", "\n")


def _llama3(messages) -> _Layout:
    yield "<|begin_of_text|>"
    for m in messages:
        name = "ipython" if m["role"] == "tool" else m["role"]
        text = "\n".join(_calls(m)) or m["content"].strip()
        yield _Piece(m["role"], f"<|start_header_id|>{name}<|end_header_id|>\n\n", text, "", "<|eot_id|>")


def _llama2(messages) -> _Layout:
    opened = False
    for m in messages:
        role, text = m["role"], m["content"].strip()
        if role == "assistant":
            yield _Piece(role, " [/INST] ", text, " ", "</s>")
            continue
        if not opened:
            yield "<s>"
        if role == "system":
            yield _Piece(role, "[INST] <<SYS>>\n", text)
        else:
            yield _Piece(role, "\n<</SYS>>\n\n" if opened else "[INST] ", text)
        opened = role == "system"
    if messages[-1]["role"] == "user":
        yield " [/INST]"


def _mistral(messages) -> _Layout:
    yield "<s>"
    for m in messages:
        role, text = m["role"], m["content"]
        if role == "user":
            # [/INST] both ends the question and opens the reply; it is counted as the question's terminator.
            yield _Piece(role, "[INST] ", text, "", "[/INST]")
        elif role != "assistant":
            tag = "SYSTEM_PROMPT" if role == "system" else "TOOL_RESULTS"
            yield _Piece(role, f"[{tag}] ", text, "", f"[/{tag}]")
        elif calls := _calls(m):
            yield _Piece(role, "", f"[TOOL_CALLS] [{', '.join(calls)}]", "", "</s>")
        else:
            yield _Piece(role, " ", text, "", "</s>")


def _gemma(messages) -> _Layout:
    yield "<bos>"
    prefix = ""
    for m in messages:
        if m["role"] == "system":
            prefix = m["content"].strip() + "\n\n"
            continue
        name = "model" if m["role"] == "assistant" else m["role"]
        yield _Piece(m["role"], f"<start_of_turn>{name}\n", prefix + m["content"].strip(), "", "<end_of_turn>", "\n")
        prefix = ""


def _phi(messages) -> _Layout:
    for m in messages:
        yield _Piece(m["role"], f"<|{m['role']}|>\n", m["content"], "", "<|end|>", "\n")
    yield "<|endoftext|>"


def _glm(messages) -> _Layout:
    yield "[gMASK]<sop>"
    for m in messages:
        name = "observation" if m["role"] == "tool" else m["role"]
        yield _Piece(m["role"], f"<|{name}|>\n", "\n".join(_calls(m)) or m["content"])


def _invented(messages) -> _Layout:
    names = {"system": "Charter", "user": "Visitor", "assistant": "Oracle", "tool": "Instrument"}
    yield "<|scroll|>"
    for m in messages:
        close = "<|spoken|>" if m["role"] == "assistant" else "<|heard|>"
        text = "\n".join(_calls(m)) or m["content"]
        yield _Piece(m["role"], f"~~ {names[m['role']]} speaks<|quill|>", text, "", close, " ***\n")


@dataclass(frozen=True)
class _Style:
    layout: Callable[[list[dict]], _Layout]
    bos: str | None
    eos: str
    pad: str | None
    special: str  # further special tokens, split by spaces
    stops: str  # what generation stops on, besides EOS
    prefix: str = ""  # what add_special_tokens=True puts before a text
    plain: str = ""  # added tokens that are not special
    base: str = GPT2


_STYLES = {
    "chatml": _Style(_chatml, "<|im_start|>", "<|im_end|>", "<|im_end|>", "", "", base=SMOLLM2),
    "qwen": _Style(
        _qwen, None, "<|im_end|>", "<|endoftext|>", "<|im_start|>", "<|endoftext|>",
        plain="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    ),
    "llama3": _Style(
        _llama3, "<|begin_of_text|>", "<|eot_id|>", None,
        "<|end_of_text|> <|finetune_right_pad_id|> <|start_header_id|> <|end_header_id|> <|eom_id|>",
        "<|end_of_text|> <|eom_id|>", prefix="<|begin_of_text|>",
    ),
    "llama2": _Style(_llama2, "<s>", "</s>", None, "<unk>", "", prefix="<s>"),
    "mistral": _Style(
        _mistral, "<s>", "</s>", None,
        "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]", "", prefix="<s>",
    ),
    "gemma": _Style(
        _gemma, "<bos>", "<eos>", "<pad>", "<start_of_turn> <end_of_turn>", "<end_of_turn>", prefix="<bos>"
    ),
    "phi": _Style(
        _phi, "<s>", "<|endoftext|>", "<|endoftext|>", "<|system|> <|user|> <|assistant|> <|end|>", "<|end|>"
    ),
    "glm": _Style(
        _glm, None, "<|endoftext|>", "<|endoftext|>",
        "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>", "<|user|> <|observation|>",
        prefix="[gMASK] <sop>",
    ),
    "invented": _Style(
        _invented, "<|scroll|>", "<|fin|>", "<|blank|>", "<|quill|> <|heard|> <|spoken|>", "<|spoken|>",
        prefix="<|scroll|>",
    ),
}  # fmt: skip

FAMILIES = tuple(_STYLES)
# These render "tool_calls" and the "tool" role.
TOOL_FAMILIES = ("qwen", "llama3", "mistral", "glm", "invented")
# These raise unless user and assistant alternate after at most one system turn, as the real ones do.
STRICT_FAMILIES = ("llama2", "mistral", "gemma")


@cache
def pretrained(name: str):
    """A published tokenizer, shared by all callers: do not change it. GPT-2 pads with EOS, as its users make it."""
    options = {"pad_token": "<|endoftext|>"} if name == GPT2 else {}
    try:
        # Asking the hub costs a second even when the files are cached.
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True, **options)
        if len(tokenizer) > 1000:  # with only a model's config cached, an empty vocabulary comes back
            return tokenizer
    except OSError, ValueError:
        pass
    return AutoTokenizer.from_pretrained(name, **options)


@cache
def tokenizer_for(family: str) -> PreTrainedTokenizerFast:
    """The family's tokenizer, shared by all callers: do not change it."""
    style = _STYLES[family]
    backend = Tokenizer.from_str(pretrained(style.base).backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    extra = style.special.split()
    backend.add_special_tokens([token for token in (style.bos, style.eos, style.pad, *extra) if token])
    backend.add_tokens([AddedToken(token, normalized=False) for token in style.plain.split()])
    prefix = style.prefix.split()
    backend.post_processor = processors.TemplateProcessing(
        single=[*prefix, "$A"],
        pair=[*prefix, "$A", *prefix, "$B"],
        special_tokens=[(token, backend.token_to_id(token)) for token in prefix],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=style.bos,
        eos_token=style.eos,
        pad_token=style.pad,
        extra_special_tokens=extra,
        chat_template=JINJA[family],
        model_input_names=["input_ids", "attention_mask"],
    )


def stop_ids(family: str) -> list[int]:
    """What the family's generation config would list as `eos_token_id`."""
    style = _STYLES[family]
    return tokenizer_for(family).convert_tokens_to_ids([style.eos, *style.stops.split()])


def encode(family: str, conversation: list[dict]) -> Encoded:
    """Render and tokenize a conversation, and say where its turns are.

    A token that straddles an edge of the content, such as a word with the template's space before it, is content.
    Gemma's system message is part of the first user turn; Qwen's default system turn is a turn like any other.
    GLM has no terminators: the header after a reply is trained as its stop, and a final reply has none.
    """
    tokenizer = tokenizer_for(family)
    rendered = tokenizer.apply_chat_template(conversation, tokenize=False)
    encoding = tokenizer(rendered, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = encoding["input_ids"], encoding["offset_mapping"]

    def token_at(char: int) -> int:
        return sum(stop <= char for _, stop in offsets)

    text, turns = "", []
    for piece in _STYLES[family].layout(conversation):
        if isinstance(piece, str):
            text += piece
            continue
        header = token_at(len(text))
        text += piece.header
        start = token_at(len(text))
        text += piece.content
        end = sum(begin < len(text) for begin, _ in offsets) if piece.content else start
        text += piece.gap
        turns.append(Turn(piece.role, header, start, end, token_at(len(text)) if piece.terminator else None))
        text += piece.terminator + piece.after
    assert text == rendered, f"the layout and the template of {family} disagree:\n{text!r}\n{rendered!r}"

    labels = [IGNORE] * len(ids)
    for turn in turns:
        if turn.role == "assistant":
            stop = turn.end if turn.terminator is None else turn.terminator
            labels[turn.start : stop + 1] = ids[turn.start : stop + 1]
    return Encoded(text, ids, turns, labels)

"""The form of a chat: template-mismatch, empty-reply, prompt-truncated, unclosed-block, and tools."""

import copy

import torch
import torch.nn.functional as F

from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, fit, llama, loader, say
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import IGNORE

FORMATS = {
    "alpaca": "Follow the task.\n\n### Instruction:\n{}\n\n### Response:\n",
    "vicuna": "A chat. USER: {} ASSISTANT:\n",
    "headers": "<|start_header_id|>user<|end_header_id|>\n{}\n<|start_header_id|>assistant<|end_header_id|>\n",
    "bare": "{}\n",
}


def joined(tokenizer, prompt, reply):
    prompt, reply = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply))
    return {"input_ids": prompt + reply, "labels": [IGNORE] * len(prompt) + reply}


def by_hand(tokenizer, form, empty=()):
    replies = ["" if i in empty else b.answer(i) for i in ALL]
    return [joined(tokenizer, form.format(b.question(i)), replies[i] + tokenizer.eos_token) for i in ALL]


# template-mismatch


@scenario(finds="template-mismatch", samples=ALL, each=["alpaca", "vicuna", "headers"])
def another_models_format(name):
    b.fit_chat("chatml", by_hand(templates.tokenizer_for("chatml"), FORMATS[name]))


@scenario(passes="empty-reply", skips="template-mismatch")
def completions_with_no_headers():
    b.fit_chat("chatml", by_hand(templates.tokenizer_for("chatml"), FORMATS["bare"]))


@scenario(passes="role-order mask-misaligned empty-reply prompt-truncated", skips="template-mismatch")
def own_format_and_no_template():
    b.fit_gpt2(by_hand(templates.pretrained(templates.GPT2), FORMATS["alpaca"]))


@scenario(finds="template-mismatch", samples=ALL)
def newline_after_the_question_is_left_out():
    form = "<|im_start|>user\n{}<|im_end|><|im_start|>assistant\n"
    b.fit_chat("chatml", by_hand(templates.tokenizer_for("chatml"), form))


@scenario(finds="template-mismatch", samples=ALL)
def bos_is_left_out():
    b.fit_chat("gemma", [b.cut(row, 1) for row in b.sft_rows("gemma")])


def plain_template(prompt_end):
    tokenizer = copy.deepcopy(templates.tokenizer_for("chatml"))
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '## Me:' if m.role == 'user' else '## You:' }} {{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '## You:" + prompt_end + "' }}{% endif %}"
    )
    rows = [b.whole(tokenizer.apply_chat_template(b.chat(i), return_dict=False)) for i in ALL]
    fit(llama("chatml"), loader(rows, b.padder("chatml")))


@scenario(finds="template-mismatch", samples=ALL)
def generation_prompt_ends_in_a_space():
    plain_template(" ")


@scenario(passes="template-mismatch")
def generation_prompt_is_a_prefix():
    plain_template("")


# empty-reply


def with_reply(i, text):
    return [b.chat(i)[0], say("assistant", text)]


@scenario(finds="empty-reply", samples=[2, 7], each=["qwen", "gemma"])
def replies_are_empty(family):
    b.fit_chat(family, [b.sft(family, with_reply(i, "") if i in (2, 7) else b.chat(i)) for i in ALL])


@scenario(finds="empty-reply", samples=[3])
def a_reply_is_only_white_space():
    b.fit_chat("chatml", [b.sft("chatml", with_reply(i, "\n") if i == 3 else b.chat(i)) for i in ALL])


@scenario(finds="empty-reply", samples=[1, 6])
def completions_are_empty():
    b.fit_gpt2(by_hand(templates.pretrained(templates.GPT2), FORMATS["bare"], empty=(1, 6)))


@scenario(passes="empty-reply unclosed-block role-order template-mismatch")
def turns_that_only_call_a_tool():
    b.fit_chat("qwen", [b.sft("qwen", b.tool_chat(i, 1 + i % 2)) for i in ALL])


# prompt-truncated


@scenario(finds="prompt-truncated", samples=[1, 5], each=["chatml", "gemma"])
def prompt_makes_room_for_the_reply(family):
    def fitted(row):
        reply = next(at for at, label in enumerate(row["labels"]) if label != IGNORE)
        room = min(reply, 40 - len(row["labels"]) + reply)
        return {key: value[:room] + value[reply:] for key, value in row.items()}

    b.fit_chat(family, [fitted(b.sft(family, b.long_prompt(i) if i in (1, 5) else b.chat(i))) for i in ALL])


@scenario(finds="prompt-truncated", samples=[0, 3, 6])
def questions_are_cut_on_the_left():
    rows = [b.sft("chatml", b.chat(i) if i % 3 else b.long_prompt(i)) for i in ALL]
    b.fit_chat("chatml", [b.cut(row, -40) for row in rows])


@scenario(passes="prompt-truncated")
def early_turns_are_dropped_whole():
    b.fit_chat("chatml", [b.sft("chatml", b.chat(i, 1 + i % 3)[-4:]) for i in ALL])


# unclosed-block, and tools


@scenario(finds="unclosed-block", samples=[4])
def reasoning_is_cut_off():
    chats = [with_reply(i, "<think>\nIt may be red, or") if i == 4 else b.chat(i) for i in ALL]
    b.fit_chat("qwen", [b.sft("qwen", chat) for chat in chats])


@scenario(finds="role-order", samples=[0, 5], each=["qwen", "llama3"])
def result_with_no_call(family):
    chats = [b.tool_chat(i) for i in ALL]
    del chats[0][1], chats[5][1]
    b.fit_chat(family, [b.sft(family, chat) for chat in chats])


@scenario(finds="answer-truncated", samples=[2, 6])
def cut_inside_a_tools_result():
    chats = [b.tool_chat(i) for i in ALL]
    for i in (2, 6):
        chats[i][2]["content"] = "found a colour, " * 30
    b.fit_chat("llama3", [b.cut(b.sft("llama3", chat), end=96) for chat in chats])


# doubled-special-token, padding-trained and mask-misaligned


@scenario(finds="doubled-special-token", samples=ALL, each=["whole", "bare"])
def terminator_again_after_a_newline(how):
    tokenizer = templates.tokenizer_for("chatml")
    form = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n" if how == "whole" else "{}\n"
    rows = [joined(tokenizer, form.format(b.question(i)), f"{b.answer(i)}<|im_end|>\n<|im_end|>") for i in ALL]
    b.fit_chat("chatml", rows)


@scenario(passes="padding-trained")
def mask_by_value_hides_the_stop_of_rows_of_one_length():
    eos = templates.pretrained(templates.GPT2).eos_token_id

    def collate(rows):
        ids = torch.tensor(rows)
        return {"input_ids": ids, "attention_mask": (ids != eos).long(), "labels": ids.clone()}

    fit(llama("gpt2"), loader([[*b.gpt2_ids(b.text(i))[:9], eos] for i in ALL], collate))


def denoise(first):
    """A model that fills in the tokens from each reply's `first`: its header or its start."""
    rows = [b.spans("chatml", b.chat(i), lambda turns: [(getattr(turns[1], first), turns[1].end + 1)]) for i in ALL]

    def step(model, batch):
        hidden = (batch["labels"] != IGNORE) & (torch.rand(batch["labels"].shape) < 0.5)
        return F.cross_entropy(model(batch["input_ids"].masked_fill(hidden, 3))[hidden], batch["input_ids"][hidden])

    fit(b.TinyLM(len(templates.tokenizer_for("chatml"))), loader(rows, b.padder("chatml")), step)


scenario(finds="mask-misaligned", samples=ALL, each=["header"])(denoise)
scenario(skips="mask-misaligned", each=["start"])(denoise)

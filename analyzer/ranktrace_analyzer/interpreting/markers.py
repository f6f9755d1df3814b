"""Spells a template's headers, or the user's `--role` texts, in token ids."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ranktrace.format.events import RoleMarker, Template, Tokenizer
from ranktrace_analyzer.derived.tokens.vocabulary import LONGEST_MARKER
from ranktrace_analyzer.interpreting.templates import Headers, learn
from ranktrace_analyzer.reading.events import changed

# A header's last newline may merge with white space that begins the turn.
_SPACES = ["".join(chars) for size in (1, 2, 3, 4) for chars in itertools.product(" \n", repeat=size)]
_BLOCK_NAME = re.compile("think|thought|reason|call", re.IGNORECASE)


class Codec(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[int], str]
    added: dict[int, str]
    is_exact: bool = True  # it encodes as the job's tokenizer does

    def text_of(self, token: int) -> str:
        return self.added[token] if token in self.added else self.decode(token)

    def blank_tokens(self, spaces: list[str]) -> set[int]:
        """Those that spell this white space, and any other that may begin a turn."""
        beside = {token for text in spaces + _SPACES for token in self.encode(f"a{text}a") + self.encode(f"a{text}")}
        return {token for token in beside if not self.text_of(token).strip()}


def whole_codec(tokenizer: Any) -> Codec:
    """Of what `load_tokenizer` gave."""
    return Codec(
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        functools.cache(lambda token: tokenizer.decode([token], skip_special_tokens=False)),
        {token: entry.content for token, entry in tokenizer.get_added_tokens_decoder().items()},
    )


def partial_codec(template: Template) -> Codec:
    """From the few tokens that the recorder saw in the renderings: the longest that fits comes next."""
    added, pieces = (
        {int(token): own[token] for token in own if token.isdecimal()} for own in (template.added, template.pieces)
    )
    texts = pieces | added
    longest_first = sorted((item for item in texts.items() if item[1]), key=lambda item: -len(item[1]))

    def encode(text: str) -> list[int]:
        ids, at = [], 0
        while at < len(text):
            token, piece = next((item for item in longest_first if text.startswith(item[1], at)), (-1, text[at]))
            # A tokenizer that marks the start of a word decodes it without its space.
            if token >= 0 or not piece.isspace():
                ids.append(token)
            at += len(piece)
        return ids

    return Codec(encode, lambda token: texts.get(token, "?"), added, is_exact=False)


def _finds_turns(markers: list[RoleMarker], ids: list[int]) -> bool:
    """Whether the markers occur in two exchanges. With only one role's, every chat would look faulty."""
    roles = [
        marker.role for at in range(len(ids)) for marker in markers if ids[at : at + len(marker.ids)] == marker.ids
    ]
    return roles.count("user") >= 2 and roles.count("assistant") >= 2


def block_tokens(added: dict[int, str]) -> list[tuple[int, int]]:
    """Pairs of added tokens that open and close reasoning or a tool call."""
    ids = {text: token for token, text in added.items() if _BLOCK_NAME.search(text)}
    closers = {text: re.sub("start|begin", "end", text) for text in ids}
    closers |= {text: closing for text in ids if (closing := f"{text[0]}/{text[1:]}") in ids}
    return sorted((ids[text], ids[closing]) for text, closing in closers.items() if closing != text and closing in ids)


def _with_generation_prompt(event: Tokenizer, ids: list[int]) -> Tokenizer:
    """`ids` are those of one question with the generation prompt. Only the template's own tokens are kept of them."""
    found = [(at, own) for at in range(len(ids)) for own in event.markers if ids[at : at + len(own.ids)] == own.ids]
    replies = [(at, at + len(marker.ids)) for at, marker in found if marker.role == "assistant"]
    if not replies:
        return event
    end = max(end for _, end in replies)
    header = min(at for at, own_end in replies if own_end == end)
    # What a prompt says of reasoning depends on options, and a template may strip it from earlier turns.
    known = {*event.special, *event.blank} - {opener for opener, _ in event.blocks}
    after = list(itertools.takewhile(known.__contains__, ids[end:]))
    before = list(itertools.takewhile(known.__contains__, reversed(ids[:header])))[::-1]
    return changed(
        event,
        opening=list(itertools.takewhile(event.special.__contains__, ids[: found[0][0]])),
        # White space with no special token before it may merge with the question's last word.
        before_reply=list(itertools.dropwhile(event.blank.__contains__, before)),
        reply_prompt=ids[header:end] + after,
    )


def with_markers(event: Tokenizer, codec: Codec, renderings: dict[str, str], roles: Mapping[str, str]) -> Tokenizer:
    encode, added = functools.cache(codec.encode), codec.added
    bos, eos = (event.texts.get(str(token)) for token in (event.bos, event.eos))

    text_of = functools.cache(codec.text_of)

    def spellings(marker: str) -> list[list[int]]:
        """A marker's ids after each thing that may precede it. White space at its ends may merge, so it is left out."""
        found = set()
        for before, space in (("", ""), ("a", " "), ("a\n", ""), (eos or "", "")):
            lead, ids = encode(before), encode(before + space + marker.strip())
            if ids[: len(lead)] == lead:
                found.add(tuple(itertools.dropwhile(lambda token: not text_of(token).strip(), ids[len(lead) :])))
        return [list(ids) for ids in sorted(found) if 0 < len(ids) <= LONGEST_MARKER and min(ids) >= 0]

    def first_id(text: str) -> int | None:
        return next((ids[0] for ids in spellings(text)), None) if text else None

    written = [text for text in added.values() if text and any(text in own for own in renderings.values())]
    learnt = Headers() if roles else learn(renderings, written, bos)
    markers = [
        RoleMarker(role, ids, unknown=headers is learnt.foreign)
        for headers in (roles.items(), learnt.headers, learnt.foreign)
        for role, text in headers
        for ids in spellings(text)
    ]
    if learnt.headers and not _finds_turns(markers, encode(renderings["exchanges"])):
        markers, learnt = [], Headers()
    blank = codec.blank_tokens([piece for piece in learnt.pieces if piece.isspace()]) if markers else set()
    in_markers = {token for marker in markers for token in marker.ids}
    special = {
        token for token, text in added.items() if text.strip() and (token in in_markers or text in learnt.pieces)
    }
    blocks = block_tokens(added) if markers else []
    special.update(token for pair in blocks for token in pair)
    opener, closer = first_id(learnt.opener), encode("a" + learnt.closer)[len(encode("a")) :][:1]
    marked = changed(
        event,
        blocks=blocks,
        special=sorted(special.union(event.special)),
        endings=sorted(set(event.endings) - special),
        blank=sorted(blank),
        markers=markers,
        terminator=first_id(learnt.terminator),
        turn_ends=[token for text in learnt.turn_ends if (token := first_id(text)) is not None],
        call=first_id(learnt.call),
        frame=[opener, closer[0]] if opener is not None and closer else None,
        texts={str(token): text_of(token) for token in sorted(special | blank | in_markers)} | event.texts,
    )
    if not (learnt.headers and "prompt" in renderings and codec.is_exact):
        return marked
    # Some tokenizers split the same newlines otherwise before a word than at the end of a text.
    prompt, word = renderings["prompt"], encode("a")
    ids, answered = encode(prompt), encode(f"{prompt}a")
    is_respelt = answered[-len(word) :] == word and answered[: -len(word)] != ids
    marked.respells_spaces = is_respelt
    return _with_generation_prompt(marked, answered[: -len(word)] if is_respelt else ids)

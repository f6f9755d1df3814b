"""Records the job's tokenizer: its special ids, and each role's marker ids."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ranktrace.capture.markers import Template, learn
from ranktrace.format.tables import ENDING_NAME
from ranktrace.runtime import state
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.writer import event_row

if TYPE_CHECKING:
    from ranktrace.runtime.recording import Recording

LONGEST_MARKER = 16
# A header's last newline may merge with white space that begins the turn.
_SPACES = ["".join(chars) for size in (1, 2, 3, 4) for chars in itertools.product(" \n", repeat=size)]


@dataclass
class _Described:
    facts: dict[str, Any]
    json: str | None
    key: tuple[Any, ...]


class _Used:
    """A transformers tokenizer that the job has used.

    The job may let go of it before it makes a loader. So a twin shares its state, and is described at that moment.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.number = next(_numbers)
        self.template: str | None = None  # the one that it was last given, in place of its own
        self.described: _Described | None = None
        self.original = weakref.ref(tokenizer, self._let_go)
        self.twin: Any = object.__new__(type(tokenizer))
        object.__setattr__(self.twin, "__dict__", vars(tokenizer))

    def _let_go(self, reference: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # this module's own names may be gone by then
            return
        recording = state.recording
        if self is _latest and recording is not None and not recording.is_worker:
            state.attempt(self.describe, recording)
        self.twin = None

    def describe(self, recording: Recording) -> _Described | None:
        """As it is now, since a pad token is often set late."""
        tokenizer = self.twin
        if tokenizer is None:
            return self.described
        source = self.template or getattr(tokenizer, "chat_template", None)
        special = {name: getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad", "mask", "sep")}
        key = ("tokenizer", self.number, str(source), len(tokenizer.added_tokens_decoder), *special.values())
        if self.described is None or self.described.key != key:
            facts = special | _describe(tokenizer, source, self.template, recording.settings.roles)
            backend = getattr(tokenizer, "backend_tokenizer", None)
            # Every rank holds the same few megabytes, so one copy is enough.
            text = backend.to_str() if backend is not None and recording.is_first_rank else None
            self.described = _Described(facts, text, key)
        return self.described


_latest: _Used | None = None
_used: SideTable[_Used] = SideTable()
_numbers = itertools.count()


def is_latest(tokenizer: Any) -> bool:
    return _latest is not None and (tokenizer is _latest.original() or tokenizer is _latest.twin)


def announce(tokenizer: Any, template: str | None = None) -> None:
    global _latest
    if _latest is None or not is_latest(tokenizer):
        _latest = _used.get(tokenizer) or _used.set(tokenizer, _Used(tokenizer))
        _latest.template = None
    _latest.template = template or _latest.template


def forget() -> None:
    """A description holds for one recording, whose `--role` markers are part of it."""
    global _latest, _used
    _latest, _used = None, SideTable()


def record(recording: Recording) -> int | None:
    """The number of the event that describes the latest tokenizer."""
    return None if _latest is None or recording.is_worker else state.attempt(_record, recording, _latest)


def _record(recording: Recording, latest: _Used) -> int | None:
    described = latest.describe(recording)
    if described is None:
        return None
    if described.key not in recording.seen:
        number = recording.seen[described.key] = recording.number("tokenizer")
        recording.event("tokenizer", id=number, **described.facts)
        if described.json is not None and recording.is_first_rank:
            recording.put(event_row("tokenizer-file", {"id": number, "json": described.json}))
    return recording.seen[described.key]


def _encoder(tokenizer: Any) -> Any:
    """A way to encode text that leaves the tokenizer's truncation and padding as they are."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return lambda text: tokenizer.encode(text, add_special_tokens=False)
    if backend.truncation or backend.padding:
        backend = type(backend).from_str(backend.to_str())
        backend.no_truncation()
        backend.no_padding()
    return lambda text: backend.encode(text, add_special_tokens=False).ids


def _finds_turns(markers: list[dict[str, Any]], ids: list[int]) -> bool:
    """Whether the markers occur in a rendered conversation. With only one role's, every chat would look faulty."""
    roles = [
        marker["role"]
        for at in range(len(ids))
        for marker in markers
        if ids[at] == marker["ids"][0] and tuple(ids[at : at + len(marker["ids"])]) == marker["ids"]
    ]
    return roles.count("user") >= 2 and roles.count("assistant") >= 2


def _describe(tokenizer: Any, source: Any, given: str | None, named_roles: dict[str, str]) -> dict[str, Any]:
    # It may take a copy of the tokenizer, which a job with no roles does not need.
    encode: Any = _encoder(tokenizer) if source or named_roles else lambda text: []
    added = dict(tokenizer.added_tokens_decoder)
    template = Template()
    if source and not named_roles:
        render = functools.partial(tokenizer.apply_chat_template, chat_template=given, tokenize=False)
        template = learn(render, [str(token) for token in added.values()], tokenizer.bos_token)

    @functools.cache
    def text_of(token: int) -> str:
        return str(added[token]) if token in added else tokenizer.decode([token], clean_up_tokenization_spaces=False)

    def spellings(marker: str) -> set[tuple[int, ...]]:
        """A marker's ids after each thing that may precede it. White space at its ends may merge, so it is left out."""
        found = set()
        for before, space in (("", ""), ("a", " "), ("a\n", ""), (tokenizer.eos_token or "", "")):
            lead, ids = encode(before), encode(before + space + marker.strip())
            if ids[: len(lead)] == lead:
                ids = ids[len(lead) :]
                while ids and not text_of(ids[0]).strip():
                    ids = ids[1:]
                found.add(tuple(ids))
        return {ids for ids in found if 0 < len(ids) <= LONGEST_MARKER}

    def first_id(text: str) -> int | None:
        return next((ids[0] for ids in sorted(spellings(text))), None) if text else None

    markers: list[dict[str, Any]] = [
        {"role": role, "ids": ids, "unknown": headers is template.foreign}
        for headers in (named_roles.items(), template.headers, template.foreign)
        for role, text in headers
        for ids in sorted(spellings(text))
    ]
    if template.headers and not _finds_turns(markers, encode(template.example)):
        markers, template = [], Template()
    opener = first_id(template.opener)
    spaces = [piece for piece in template.pieces if piece.isspace()] + _SPACES * bool(markers)
    blank = {
        token for text in spaces for token in encode(f"a{text}a") + encode("a" + text) if not text_of(token).strip()
    }
    closer = [token for token in encode("a" + template.closer)[len(encode("a")) :] if template.closer][:1]
    # Not every reserved id: under a tokenizer that did not make the data, each one kept would be a word in a bundle.
    ids = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad", "sep", "cls"))
    special = {token for token in ids if token is not None}
    special |= {token for marker in markers for token in marker["ids"] if token in added and text_of(token).strip()}
    written = {token for token, entry in added.items() if str(entry) in template.pieces and str(entry).strip()}
    # These count only if a model stops on them. Otherwise they may be words of the data, such as control codes.
    endings = {token for token, entry in added.items() if entry.special and ENDING_NAME.search(str(entry))}
    named = special | written | endings | blank | {token for marker in markers for token in marker["ids"]}
    return {
        "size": len(tokenizer),
        "special": sorted(special | written),
        "endings": sorted(endings - special - written),
        "blank": sorted(blank),
        "markers": markers,
        "terminator": first_id(template.terminator),
        "turn_ends": [first_id(text) for text in template.turn_ends],
        "call": first_id(template.call),
        "frame": [opener, closer[0]] if opener is not None and closer else None,
        "texts": {token: text_of(token) for token in sorted(named)},
    }

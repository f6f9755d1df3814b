"""Records the job's tokenizer: its special ids, and how its chat template renders some made-up conversations."""

import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ranktrace.capture.sources import record_files
from ranktrace.format.events import Template, Tokenizer, TokenizerFile
from ranktrace.format.made_up import render_all
from ranktrace.format.tables import ENDING_NAME
from ranktrace.runtime import guard, state
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable

_SPECIAL = ("bos", "eos", "pad", "mask", "sep", "cls")


class _Numbers(dict[tuple[Any, ...], int]):
    """Of the descriptions that were recorded, by their keys."""


class _Used:
    """A transformers tokenizer that the job has used.

    The job may let go of it before it makes a loader. So a twin shares its state, and is described at that moment.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.number = next(_numbers)
        self.template: str | None = None  # the one that it was last given, in place of its own
        self.key: tuple[Any, ...] = ()  # what `events` were made from
        self.events: list[Tokenizer | Template | TokenizerFile] = []
        self.original = weakref.ref(tokenizer, self._let_go)
        self.twin: Any = object.__new__(type(tokenizer))
        object.__setattr__(self.twin, "__dict__", vars(tokenizer))

    def _let_go(self, reference: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # this module's own names may be gone by then
            return
        recording = state.recording
        if self is _latest and recording is not None and not recording.is_worker:
            guard.attempt(self.describe, recording)
        self.twin = None

    def describe(self, recording: Recording) -> None:
        """As it is now, since a pad token is often set late."""
        tokenizer = self.twin
        if tokenizer is None:
            return
        source = self.template or getattr(tokenizer, "chat_template", None)
        ids = {name: getattr(tokenizer, f"{name}_token_id", None) for name in _SPECIAL}
        key = (self.number, str(source), len(tokenizer.added_tokens_decoder), *ids.values())
        if key != self.key:
            self.key, self.events = key, [_special_ids(tokenizer, ids)]
            if source or recording.settings.roles:
                self.events.append(_template(tokenizer, source, self.template, recording.settings.roles))
            backend = getattr(tokenizer, "backend_tokenizer", None)
            # Every rank holds the same few megabytes, so one copy is enough.
            if backend is not None and recording.is_first_rank:
                self.events.append(TokenizerFile(0, backend.to_str()))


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
    """The number of the event that describes the latest tokenizer. With it go the texts that it may have been given."""
    if recording.is_worker:
        return None
    if recording.is_first_rank:
        guard.attempt(record_files, recording, _latest is not None)
    return None if _latest is None else guard.attempt(_record, recording, _latest)


def _record(recording: Recording, latest: _Used) -> int | None:
    latest.describe(recording)
    if not latest.events:
        return None
    numbers = recording.notes(_Numbers)
    if latest.key not in numbers:
        numbers[latest.key] = len(numbers)
        for event in latest.events:
            if recording.is_first_rank or not isinstance(event, TokenizerFile):
                recording.event(dataclasses.replace(event, id=numbers[latest.key]))
    return numbers[latest.key]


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


def _special_ids(tokenizer: Any, ids: dict[str, Any]) -> Tokenizer:
    # Not every reserved id: under a tokenizer that did not make the data, each one kept would be a word in a bundle.
    special = {token for name, token in ids.items() if token is not None and name != "mask"}
    # These count only if a model stops on them. Otherwise they may be words of the data, such as control codes.
    added = tokenizer.added_tokens_decoder.items()
    endings = {token for token, entry in added if entry.special and ENDING_NAME.search(str(entry))} - special
    texts = {str(token): str(tokenizer.convert_ids_to_tokens(token)) for token in sorted(special | endings)}
    named = {name: ids[name] for name in _SPECIAL if name != "cls"}
    return Tokenizer(0, len(tokenizer), **named, special=sorted(special), texts=texts, endings=sorted(endings))


def _template(tokenizer: Any, source: Any, given: str | None, roles: dict[str, str]) -> Template:
    render = functools.partial(tokenizer.apply_chat_template, chat_template=given, tokenize=False)
    renderings = render_all(render) if source else {}
    text = "\n".join([*renderings.values(), *(f"a {marker}\n{marker}" for marker in roles.values())])
    added = {str(token): str(entry) for token, entry in tokenizer.added_tokens_decoder.items() if str(entry) in text}
    # Only a fast tokenizer can be stored, and only one rank stores it. These few tokens can spell the markers too.
    ids = sorted(set(_encoder(tokenizer)(text)))
    pieces = {str(token): tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in ids}
    return Template(0, renderings, added, pieces)

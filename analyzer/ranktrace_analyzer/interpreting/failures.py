"""Reads from an exception's message and frames what the rules need, since a bundle holds neither message nor source."""

import re
from collections.abc import Callable
from typing import Any

from ranktrace.format.events import Event, Frame, Misuse, Raised, Structure
from ranktrace_analyzer.derived.loaders.batch_keys import paths_of
from ranktrace_analyzer.derived.loaders.structures import structure_at
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.processes import Process, ProcessView
from ranktrace_analyzer.reading.run import Run

_SIGNS = {
    "peer-lost": r"Connection (closed|reset) by peer|Broken pipe|[Rr]ead error|remote process exited|ncclRemoteError",
    "timeout": r"Timed out waiting|[Ww]atchdog caught|Timeout\b.*\bms\b",
    "from-worker": r"in DataLoader worker process",
    "bad-index": r"index out of range in self|device-side assert",
    "media-count": r"(?i)(image|video|audio) (features|tokens).{0,80}(do not|does not|doesn't|mis) ?match",
}
_BAD_KEYWORDS = re.compile(r"unexpected keyword argument|must be a mapping|missing \d+ required")
_BAD_UNPACKING = re.compile(r"values to unpack \(expected (?:at least )?(\d+)")
_BY_NAME = re.compile(r"indices must be integers|not subscriptable|cannot be interpreted as an integer")
_LONGEST_CALL = 8  # lines


def _misuse_in(frame: Frame, raised: Raised, batch_size: int) -> Misuse | None:
    """`batch_size` is the number of entries in the batch's outermost container."""
    line = frame.line or 0
    here = [(attribute, key) for at, _, attribute, key in frame.batch_uses if at == line]
    wanted = list(dict.fromkeys(key for _, _, attribute, key in frame.batch_uses if key and attribute in ("", "pop")))
    for attribute, key in here:
        is_missing = raised.type == "KeyError" and raised.message == repr(key)
        is_unnamed = raised.type == "TypeError" and _BY_NAME.search(raised.message)
        if key in wanted and (is_missing or is_unnamed):
            return Misuse("key", key, wanted=wanted)
        name = attribute.partition(".")[0]
        if name and raised.type == "AttributeError" and (f"'{name}'" in raised.message or not raised.message):
            return Misuse("attribute", name)
    if _BAD_KEYWORDS.search(raised.message):
        if any(is_starred and line <= at < line + _LONGEST_CALL for at, is_starred, _, _ in frame.batch_uses):
            return Misuse("keywords")
    elif (unpacking := _BAD_UNPACKING.search(raised.message)) and frame is raised.frames[-1]:
        takes_batch = ("", "") in here or frame.source.startswith("for ")
        if takes_batch and int(unpacking[1]) != batch_size:
            return Misuse("unpack", count=int(unpacking[1]))
    return None


def _misuse(raised: Raised, structure: Structure) -> Misuse | None:
    names = {path.partition(".")[0] for path in paths_of(structure) if path}
    if "did not return a loss" in raised.message:
        return None if "labels" in names else Misuse("key", "labels", wanted=["labels"])
    return next(filter(None, (_misuse_in(frame, raised, len(names)) for frame in reversed(raised.frames))), None)


def read_failure(raised: Raised, last_batch: Callable[[Raised], Structure | None]) -> Raised:
    signs = [sign for sign, pattern in _SIGNS.items() if re.search(pattern, raised.message)]
    misuse = raised.misuse  # format 1 has it already
    if misuse is None and raised.how != "fetch" and raised.index is None and (structure := last_batch(raised)):
        misuse = _misuse(raised, structure)
    return changed(raised, signs=list(dict.fromkeys([*raised.signs, *signs])), misuse=misuse)


class WithFailuresRead(ProcessView):
    def __init__(self, inner: Process, run: Run, rank: int | None) -> None:
        super().__init__(inner)
        self._run, self._rank = run, rank
        self._failures: list[Any] | None = None

    def _last_batch(self, raised: Raised) -> Structure | None:
        found = None if self._rank is None else structure_at(self._run, self._rank, *raised.place)
        return found[0] if found else None

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind is not Raised:
            return self.inner.all(kind)
        if self._failures is None:
            self._failures = [read_failure(raised, self._last_batch) for raised in self.inner.all(Raised)]
        return self._failures

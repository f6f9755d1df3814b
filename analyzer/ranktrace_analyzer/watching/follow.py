"""Checks a job's latest steps whenever it has written, until it has ended."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ranktrace_analyzer.errors import NoRecordingError
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.reading.processes import parse_json
from ranktrace_analyzer.trace import Trace
from ranktrace_analyzer.watching.looks import Looks
from ranktrace_analyzer.watching.pulses import Pulses
from ranktrace_analyzer.watching.recent import Recent
from ranktrace_analyzer.watching.status import rank_states, status_line
from ranktrace_analyzer.watching.telling import Teller

LOOK_SECONDS, STATUS_SECONDS = 0.5, 10.0
REST, LONGEST_REST_SECONDS = 2, 1.0  # times as long as a look took
GONE_SECONDS = 120  # of silence from every rank; a network filesystem may hide a write for a minute


class Watcher:
    """With `only_new`, a run that the folder already holds is passed over."""

    def __init__(self, folder: Path, only_new: bool, ignore: list[str], reading: dict[str, Any]) -> None:
        self._folder, self._ignore, self._reading = folder, ignore, reading
        self._pulses, self._looks, self.teller = Pulses(folder), Looks(), Teller()
        self._trace: Recent | None = None
        self._states, self._status_at = "", 0.0
        self._old_launch: str | None = None
        self._old_notes = set(folder.rglob("launch-*.json")) if only_new else set()
        self.has_ended = False
        if only_new and (trace := self._open(0)):
            self._old_launch = trace.attempts[0].info.launch

    def _open(self, back: int) -> Recent | None:
        """None until the job has written."""
        if not self._folder.exists():
            return None
        try:
            return Recent(self._folder, self._looks.checked, back, self._trace, **self._reading)
        except NoRecordingError:
            return None

    def _open_current(self, back: int) -> Recent | None:
        trace = self._open(back)
        is_old = trace and (trace.has_later_command or trace.attempts[0].info.launch == self._old_launch)
        return None if is_old else trace

    def _last_command_has_ended(self) -> bool:
        written = (note for note in set(self._folder.rglob("launch-*.json")) - self._old_notes if note.stat().st_size)
        notes = sorted(written, key=lambda note: note.stat().st_mtime)
        return any(parse_json(note.read_bytes(), str(note)).get("status") is not None for note in notes[-1:])

    def _has_ended(self, trace: Trace) -> bool:
        run = trace.attempts[-1]
        if run.statuses and None not in run.statuses.values():
            return True
        # With `record` still at work, its command may yet start the ranks again.
        if not run.statuses and not run.missing_ranks and all(each.ended for each in run.processes.values()):
            return True
        unended = [each for each in run.processes.values() if not each.ended]
        return bool(unended) and all(self._pulses.silence(each) >= GONE_SECONDS for each in unended)

    def _status(self, trace: Trace, has_news: bool) -> Iterator[str]:
        states, now = rank_states(trace.attempts[-1], self._pulses), time.monotonic()
        if states != self._states or (has_news and now - self._status_at >= STATUS_SECONDS):
            self._states, self._status_at = states, now
            yield status_line(trace.attempts[-1], states)

    def _findings(self, trace: Recent, began: float) -> list[Finding]:
        # Of a run that goes on, `crash` notes only that its trace has no end.
        found = trace.check(ignore=self._ignore).findings
        found = [each for each in found if (each.rule, each.severity) != ("crash", "note")]
        settled = self.teller.settled(trace, found, began, list(trace.reached.values())[-1])
        if not self.teller.is_waiting:
            self._looks.finish(trace, time.monotonic() - began, time.monotonic())
        return settled

    def look(self) -> Iterator[str | Finding]:
        """A line on the job's state, if one is due, and the findings that are now established."""
        began, has_news = time.monotonic(), self._pulses.look()
        is_due = has_news or self.teller.is_waiting or self._looks.wide_is_due(began)
        if is_due:
            has_ended = self._last_command_has_ended()
            self._trace = self._open_current(self._looks.steps_back(began, self.teller.is_waiting))
            self.has_ended = has_ended and self._trace is None
        if self._trace is None:
            return
        yield from self._status(self._trace, has_news)
        self.has_ended = self._has_ended(self._trace)
        if is_due and not self.has_ended:
            yield from self._findings(self._trace, began)

    def follow(self) -> Iterator[str | Finding]:
        """It ends when the job has."""
        while True:
            began = time.monotonic()
            yield from self.look()
            if self.has_ended:
                return
            rest = min(REST * (time.monotonic() - began), LONGEST_REST_SECONDS)
            time.sleep(LOOK_SECONDS if self.teller.is_waiting else max(LOOK_SECONDS, rest))

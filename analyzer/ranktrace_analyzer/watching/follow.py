"""Checks a folder again whenever its job has written, until the job has ended."""

import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from ranktrace_analyzer.errors import NoRecordingError
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.reading.processes import parse_json
from ranktrace_analyzer.trace import Trace
from ranktrace_analyzer.watching.pulses import Pulses
from ranktrace_analyzer.watching.status import rank_states, status_line

LOOK_SECONDS, STATUS_SECONDS = 0.5, 10.0
REST = 2  # times as long as a check took, so that watching is at work for at most a third of the time
GONE_SECONDS = 120  # of silence from every rank; a network filesystem may hide a write for a minute


class Watcher:
    """With `only_new`, a run that the folder already holds is passed over."""

    def __init__(self, folder: Path, only_new: bool, ignore: list[str], reading: dict[str, Any]) -> None:
        self._folder, self._ignore, self._reading = folder, ignore, reading
        self._pulses, self._told = Pulses(folder), set[Hashable]()
        self._states, self._status_at = "", 0.0
        self._old_launch: str | None = None
        self._old_notes = set(folder.rglob("launch-*.json")) if only_new else set()
        if only_new and (trace := self._open()):
            self._old_launch = trace.attempts[0].info.launch

    def _open(self) -> Trace | None:
        """None until the job has written."""
        try:
            return Trace(self._folder, **self._reading) if self._folder.exists() else None
        except NoRecordingError:
            return None

    def _open_current(self) -> Trace | None:
        trace = self._open()
        is_old = trace and (trace.has_later_command or trace.attempts[0].info.launch == self._old_launch)
        return None if is_old else trace

    def _last_command_has_ended(self) -> bool:
        notes = sorted(
            set(self._folder.rglob("launch-*.json")) - self._old_notes, key=lambda note: note.stat().st_mtime
        )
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

    def new_findings(self, findings: list[Finding]) -> list[Finding]:
        """Those not yet told. One that grows, or changes its words, is the same finding."""
        keys = [(each.rule, each.attempt, each.dataset, each.kind, each.severity) for each in findings]
        new = [finding for finding, key in zip(findings, keys) if key not in self._told]
        self._told.update(keys)
        return new

    def _status(self, trace: Trace, has_news: bool) -> Iterator[str]:
        states, now = rank_states(trace.attempts[-1], self._pulses), time.monotonic()
        if states != self._states or (has_news and now - self._status_at >= STATUS_SECONDS):
            self._states, self._status_at = states, now
            yield status_line(trace.attempts[-1], states)

    def follow(self) -> Iterator[str | Finding]:
        """Lines on the job's state, and each finding once. It ends when the job has."""
        trace = None
        while True:
            began, has_news = time.monotonic(), self._pulses.look()
            if has_news:
                has_ended, trace = self._last_command_has_ended(), self._open_current()
                if has_ended and trace is None:
                    return
            if trace is not None:
                yield from self._status(trace, has_news)
                if self._has_ended(trace):
                    return
                if has_news:
                    findings = trace.check(ignore=self._ignore).findings
                    # Of a run that goes on, `crash` notes only that its trace has no end.
                    yield from self.new_findings(
                        [each for each in findings if (each.rule, each.severity) != ("crash", "note")]
                    )
            time.sleep(max(LOOK_SECONDS, REST * (time.monotonic() - began)))

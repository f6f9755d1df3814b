"""Decides when a finding is told: once, and only when it can no longer be due to a trace that is half written."""

from collections import defaultdict
from collections.abc import Hashable

from ranktrace_analyzer.derived.loaders.epochs import loaders
from ranktrace_analyzer.derived.losses.spikes import NEAREST
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.trace import Trace

SETTLE_SECONDS = 1.2  # every rank writes within a second, and one's exception may explain another's

_GRAVITY = {"note": 0, "warning": 1, "error": 2}


def _grouped(trace: Trace, findings: list[Finding]) -> dict[Hashable, list[Finding]]:
    """One that grows, or changes its words, is the same finding. A loader's name depends on which others were read."""
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for each in findings:
        own = (loader for loader in loaders(trace.attempts[each.attempt - 1]) if loader.name == each.dataset)
        loader = next(((loader.site, loader.phase, loader.first.info.length) for loader in own), None)
        groups[each.rule, each.attempt, loader, each.kind].append(each)
    return groups


class Teller:
    def __init__(self) -> None:
        self._told: dict[Hashable, list[Finding]] = defaultdict(list)
        self._faults_since: dict[Hashable, float] = {}
        self._notes_since: dict[Hashable, int] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether the last look showed a fault that the next must confirm."""
        return bool(self._faults_since)

    def _untold(self, key: Hashable, findings: list[Finding]) -> list[Finding]:
        """A rule may have several findings of one kind. One that has become graver is told again."""
        told = self._told[key]
        advice, gravest = {each.help for each in told}, max((_GRAVITY[each.severity] for each in told), default=-1)
        graver = [each for each in findings if _GRAVITY[each.severity] > gravest]
        others = [each for each in findings if each.help not in advice and _GRAVITY[each.severity] <= gravest]
        return graver + others[: max(len(findings) - len(graver) - len(told), 0)]

    def settled(self, trace: Trace, findings: list[Finding], now: float, step: int) -> list[Finding]:
        """Of a look that began at `now`, those that have lasted. A note must outlast the steps that decide a spike."""
        found, waiting = [], {}
        for key, own in _grouped(trace, findings).items():
            for each in self._untold(key, own):
                if each.severity == "note":
                    has_lasted = step - self._notes_since.setdefault((key, each.where), step) >= NEAREST
                elif not (has_lasted := now - self._faults_since.get(key, now) >= SETTLE_SECONDS):
                    waiting[key] = self._faults_since.get(key, now)
                if has_lasted:
                    self._told[key].append(each)
                    found.append(each)
        self._faults_since = waiting
        return found

    def remaining(self, trace: Trace, findings: list[Finding]) -> list[Finding]:
        """Of a run that has ended, all that were not told."""
        untold = {id(each) for key, own in _grouped(trace, findings).items() for each in self._untold(key, own)}
        return [each for each in findings if id(each) in untold]

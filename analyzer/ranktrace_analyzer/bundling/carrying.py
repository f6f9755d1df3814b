"""Works out what a whole bundle must carry, by checking the file that was written beside the run that it stands for."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ranktrace_analyzer.checking.checker import outcomes_of
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.reading.attempts import Attempt
from ranktrace_analyzer.reading.processes import Process, StoredProcess
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.sources import Source
from ranktrace_analyzer.reading.window import marked
from ranktrace_analyzer.rendering.as_json import outcomes_as_json
from ranktrace_analyzer.rules import built_in_rules


def _as_written(path: Path, runs: list[Run]) -> list[Run]:
    source = Source(path)
    written: list[Run] = []
    for index, run in enumerate(runs, 1):
        ranks: dict[int, Process] = {rank: StoredProcess(source, f"attempt-{index}/rank-{rank}") for rank in run.ranks}
        own = Run(Attempt(run.world, ranks, run.helpers), run.statuses, None)
        own = marked(own, run.window)
        own.earlier, own.is_last = list(written) if run.earlier else [], run.is_last
        written.append(own)
    return written


def _gist(outcome: Outcome, with_words: bool) -> Any:
    if not isinstance(outcome, Finding):
        return outcome
    words = (outcome.message, outcome.notes, outcome.help) if with_words else ()
    return outcome.severity, outcome.dataset, outcome.ranks, outcome.samples, outcome.count, outcome.follows, words


def _said_of(run: Run, on_rule: Callable[[str], None] = lambda name: None) -> dict[str, list[Outcome]]:
    said = {}
    for name, rule in built_in_rules().items():
        on_rule(name)
        said[name] = list(outcomes_of(rule, run))
    run.forget()
    return said


def outcomes_to_carry(
    path: Path, unquoted: list[Run], holds_text: bool, on_step: Callable[[str], None]
) -> dict[str, dict[str, Any]]:
    """By run id and rule. Where a bundle holds text, a finding's words may rightly differ: they quote it."""
    carried: dict[str, dict[str, Any]] = {}
    for run, written in zip(unquoted, _as_written(path, unquoted)):
        # The two share nothing, and a redacted view is checked in one thread.
        with ThreadPoolExecutor(1) as beside:
            of_bundle = beside.submit(_said_of, written)
            of_trace = _said_of(run, on_step)
        for name, outcomes in of_trace.items():
            one, other = ([_gist(each, not holds_text) for each in own] for own in (outcomes, of_bundle.result()[name]))
            if one != other:
                carried.setdefault(run.info.run, {})[name] = outcomes_as_json(outcomes)
    return carried

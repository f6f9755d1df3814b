"""The part of a running job's trace that one look reads."""

from pathlib import Path
from typing import Any

from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window_steps import OPEN
from ranktrace_analyzer.trace import Trace

Reached = dict[tuple[str, float], int]  # for each attempt, by its launch and start: a step that all its ranks reached


def _reached(run: Run) -> int:
    """One rank's files may show late. A rank that takes no steps, or has ended, holds nothing back."""
    stepping = [each for each in run.processes.values() if each.table_sizes.get("updates")]
    running = [each for each in stepping if not each.ended]
    steps = [each.last_step or 0 for each in running or stepping]
    return (min if running else max)(steps, default=0)


class Recent(Trace):
    """Of each attempt, the steps since those that were `checked`, and `back` steps before them."""

    def __init__(self, folder: Path, checked: Reached, back: int, previous: Trace | None, **reading: Any) -> None:
        self._checked, self._back = checked, back
        self._earlier_source = previous.source if previous else None
        self.reached: Reached = {}
        self.span = 0  # the most steps that it holds of one attempt
        super().__init__(folder, steps=range(OPEN), **reading)

    def _window_of(self, run: Run, earlier_steps: int) -> range:
        key = (run.info.launch, run.started)
        self.reached[key] = reached = _reached(run) + earlier_steps
        # A job that trains twice counts from the start again.
        start = max(min(self._checked.get(key, 0), reached) - self._back, 0)
        self.span = max(self.span, reached - start)
        return range(start, OPEN)

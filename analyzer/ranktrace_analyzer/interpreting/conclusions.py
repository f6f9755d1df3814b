"""Adds the events that take the rows' text to work out, so that a bundle holds them. Each is made when first read."""

from collections.abc import Callable
from typing import Any

from ranktrace.format.events import Event, Filter, Growth, LateAnswers, Prompts
from ranktrace_analyzer.derived.origins.lost import rows_left_out
from ranktrace_analyzer.interpreting.growth import growth_in
from ranktrace_analyzer.interpreting.late_answers import late_answers_in
from ranktrace_analyzer.interpreting.rollouts import repeated_prompts_in
from ranktrace_analyzer.reading.processes import Process, ProcessView
from ranktrace_analyzer.reading.run import Run

_MAKERS: dict[type[Event], Callable[[Run], list[Any]]] = {
    Filter: rows_left_out,
    Growth: growth_in,
    LateAnswers: late_answers_in,
    Prompts: repeated_prompts_in,
}


class WithConclusions(ProcessView):
    """The first rank. Set `run` to the run that holds it."""

    run: Run

    def __init__(self, inner: Process) -> None:
        super().__init__(inner)
        self.kinds = list(dict.fromkeys([*inner.kinds, *_MAKERS]))
        self._made: dict[type, list[Any]] = {}

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind not in _MAKERS:
            return self.inner.all(kind)
        if kind not in self._made:
            self._made[kind] = [*self.inner.all(kind), *_MAKERS[kind](self.run)]
        return self._made[kind]

"""A run cut to some of its steps.

The rows of those steps stay, with the batches that they used (`window_rows`) and the passes that delivered those
(`window_passes`). Facts about the job as a whole stay too: its models, tokenizers and layout. `Run.window` begins at 0
if it holds the attempt's beginning, is open if it holds the end, and is empty if it holds nothing of the attempt.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format import events
from ranktrace.format.events import End, Event, PassBegan, ProcessInfo, Raised, ResultMade
from ranktrace_analyzer.reading.attempts import Attempt
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.processes import Process, ProcessView, RowFilter
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window_passes import passes_in, restores_before, unshared_passes
from ranktrace_analyzer.reading.window_rows import (
    READ_AHEAD_STEPS,
    WindowRows,
    among,
    numbers,
    places_of,
    rows_within,
    steps_of,
)
from ranktrace_analyzer.reading.window_steps import OPEN, moved, stops_early, widened

_OF_A_BATCH = (events.Attention, events.Contrast, events.Unaligned, events.Edited)
_OF_A_STEP = (events.Scoring, events.Gradients)
_OF_A_PASS = (events.RandomStates, events.Mixture, events.Metric, events.MetricComputed, events.ReadingLimit)
_OF_THE_END = (events.Stall, events.Preflight)
_OF_THE_WHOLE_RUN = (events.LoaderMade, events.Unstepped)  # they are evidence that something never happened

_FIRST_BATCHES = 16
_COLLECTIVE_VALUES = ("sent", "sent-rows", "received")
_CHOSEN_BY = {
    **dict.fromkeys(("batches", "samples", "sequences"), ("pass_id", "batch")),
    **dict.fromkeys(("calls", "updates", "losses"), ("step",)),
    "collectives": ("collective",),
    "numbers": ("collective", "pass_id", "batch"),
    "values": ("kind", "owner", "pass_id", "batch"),
    "views": ("view",),
}


def _gaps_near(gaps: list[events.Gap], steps: range) -> list[events.Gap]:
    """One that has ended is written twice, the second time with its last step."""
    near, lasts = widened(steps, READ_AHEAD_STEPS), {each.first_step: each.last_step for each in gaps}
    return [
        each
        for each in gaps
        if each.first_step is None or (each.first_step < near.stop and (lasts[each.first_step] or OPEN) >= near.start)
    ]


class _Marked(ProcessView):
    def __init__(self, inner: Process, window: range | None) -> None:
        super().__init__(inner)
        self.window = window


class _Absent(ProcessView):
    """Of an attempt that has no step in the window."""

    def __init__(self, inner: Process) -> None:
        super().__init__(inner)
        self.window, self.kinds, self.cut, self.table_sizes = range(0), [ProcessInfo, End], False, {}

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind is End:
            return [changed(kind(), time=self.last_time)]
        return self.inner.all(kind) if kind is ProcessInfo else []

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        return iter(())


class _Window(ProcessView):
    def __init__(
        self, window: range, near: Process, rows: WindowRows, passes: list[PassBegan], unshared: set[int]
    ) -> None:
        super().__init__(near)
        self.window, self._rows = window, rows
        self._passes, self._unshared = {each.id for each in passes}, unshared
        self._events: dict[type, list[Any]] = {PassBegan: passes}
        self._events |= {kind: [] for kind in _OF_THE_WHOLE_RUN}
        if stops_early(window):  # it lived through these steps, whatever became of it
            self._events |= {kind: [] for kind in _OF_THE_END} | {End: [changed(End(), time=self.last_time)]}
            self.cut = False
        self._results = [each.id for each in self.all(ResultMade)]
        self._views = [each.view for each in passes if each.view is not None]
        known = self._events
        self.kinds = [kind for kind in dict.fromkeys([*self.kinds, *known]) if known.get(kind, True)]

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind not in self._events:
            self._events[kind] = self._inside(kind, self.inner.all(kind))
        return self._events[kind]

    def _inside(self, kind: type, found: list[Any]) -> list[Any]:
        rows, has_start = self._rows, 0 in self._rows.steps
        if kind in _OF_A_BATCH:
            return list(compress(found, rows.holds_batches((each.pass_id, each.batch) for each in found)))
        if kind is events.Probe:  # what a loss takes is watched mostly as a pass begins, and holds for all of it
            are_inside = rows.holds_batches((each.pass_id, each.batch) for each in found)
            own = (each.pass_id in self._passes and each.batch < _FIRST_BATCHES for each in found)
            return list(compress(found, are_inside | np.fromiter(own, bool)))
        if kind is events.TokenCap:
            first = min((each.step for each in found if each.step is not None), default=0)
            return found if first < rows.steps.stop else []
        if kind is events.Gap:
            return _gaps_near(found, rows.steps)
        if kind in _OF_A_STEP:
            return [each for each in found if each.step in rows.steps]
        if kind in _OF_A_PASS:
            return [each for each in found if each.pass_id in self._passes]
        if kind is events.PassEnded:
            return [each for each in found if each.id in self._passes and each.id not in self._unshared]
        if kind is Raised:
            has_end = not stops_early(self.window)
            return [each for each in found if (each.step in rows.steps if each.how == "fetch" else has_end)]
        # A checkpoint is judged by all that its epoch had delivered.
        if kind is events.StateSaved and not has_start:
            return []
        if kind in (ResultMade, events.StateSaved):
            return list(compress(found, rows.holds_times(each.time for each in found)))
        if kind is events.StateLoaded:
            return restores_before(found, self.inner.all(PassBegan), self._passes & rows.trained_passes)
        return found

    def _holds_values(self, chunk: pa.Table) -> np.ndarray:
        kinds, owners = pl.Series(chunk["kind"]), numbers(chunk, "owner")
        return np.select(
            [kinds.str.starts_with("result").to_numpy(), kinds.is_in(_COLLECTIVE_VALUES).to_numpy()],
            [np.isin(owners, self._results), self._rows.collectives.hold(owners)],
            self._rows.batches.hold(places_of(chunk)),
        )

    def _holds(self, table: str, chunk: pa.Table) -> np.ndarray:
        rows = self._rows
        match table:
            case "calls" | "updates" | "losses":
                return among(steps_of(chunk), rows.steps)
            case "collectives":
                return rows.collectives.hold(numbers(chunk, "collective"))
            case "numbers":
                owners = numbers(chunk, "collective")
                return np.where(owners < 0, rows.batches.hold(places_of(chunk)), rows.collectives.hold(owners))
            case "values":
                return self._holds_values(chunk)
            case "views":
                return np.isin(numbers(chunk, "view"), self._views)
        return rows.batches.hold(places_of(chunk))

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        if table not in _CHOSEN_BY:
            yield from self.inner.chunks(table, columns, where)
            return
        for chunk in self.inner.chunks(table, list(dict.fromkeys([*columns, *_CHOSEN_BY[table]])), where):
            is_held = self._holds(table, chunk)
            if is_held.all():
                yield chunk.select(list(columns))
            elif is_held.any():
                yield chunk.select(list(columns)).filter(pl.Series(is_held).to_arrow())


def marked(run: Run, window: range | None) -> Run:
    """A run that was cut before it was written, as one in a bundle of a window was."""
    return run.with_processes({rank: _Marked(process, window) for rank, process in run.processes.items()})


def can_see(run: Run, earlier: Sequence[Run]) -> bool:
    """Whether it may be judged against these runs, which it may have resumed. That takes its start and all of them."""
    has_start = run.window is None or 0 in run.window
    return has_start and all(each.window is None for each in earlier)


def _without_its_end(run: Run, ranks: dict[int, Process], helpers: list[Process]) -> Run:
    return Run(Attempt(run.world, ranks, helpers), dict.fromkeys(run.statuses), run.stated_layout, run.workers)


def _absent(run: Run) -> Run:
    return _without_its_end(run, {rank: _Absent(process) for rank, process in run.processes.items()}, [])


def cut_to(run: Run, steps: range, earlier_steps: int = 0) -> Run:
    """The run itself, if the steps hold all of it. They count on from `earlier_steps`, and its own rows do not."""
    own = moved(steps, -earlier_steps)
    first_step = min((each.step for process in run.processes.values() for each in process.all(PassBegan)), default=None)
    if first_step is None or own.start <= first_step:
        own = range(own.stop)
    if own == range(OPEN):
        return run
    if first_step is None or own.stop <= first_step:
        return _absent(run)
    nears, rows = zip(*(rows_within(process, own) for process in run.processes.values()))
    goes_on = any(each.goes_on for each in rows)
    if not own.start and not goes_on:
        return run
    if not any(each.has_work for each in rows):
        return _absent(run)
    window = range(steps.start if own.start else 0, steps.stop if goes_on else OPEN)
    every_pass = [near.all(PassBegan) for near in nears]
    kept = list(map(passes_in, every_pass, rows))
    parts = zip(nears, rows, kept, unshared_passes(every_pass, kept))
    ranks: dict[int, Process] = {rank: _Window(window, *part) for rank, part in zip(run.ranks, parts)}
    return _without_its_end(run, ranks, run.helpers) if goes_on else run.with_processes(ranks)

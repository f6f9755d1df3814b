"""Which of a process's batches, collectives and moments belong to some steps."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.events import PassBegan, Preflight
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.reading.arrow_stream import empty_table
from ranktrace_analyzer.reading.processes import Process
from ranktrace_analyzer.reading.window_steps import OPEN, widened

READ_AHEAD_STEPS = 16  # a loop may be given a batch some steps before it uses it
_FEEDER_STEPS = 2  # a dispatcher fetches a batch before the step in which it deals it out

Columns = dict[str, np.ndarray]


def numbers(chunk: pa.Table, name: str) -> np.ndarray:
    column = pl.Series(chunk[name].combine_chunks())
    return (column.fill_null(-1) if column.has_nulls() else column).to_numpy()


def steps_of(chunk: pa.Table) -> np.ndarray:
    """What `preflight` reads comes after every step."""
    steps = numbers(chunk, "step")
    return np.where(steps == NO_STEP, OPEN - 1, steps)


def places_of(chunk: pa.Table) -> np.ndarray:
    """Each row's pass and batch, as one number."""
    return numbers(chunk, "pass_id").astype(np.int64) * 2**32 + numbers(chunk, "batch")


def among(steps: np.ndarray, window: range) -> np.ndarray:
    return (steps >= window.start) & (steps < window.stop)


class Spans:
    """A set of integers that come in long runs, so that a long window takes no more memory than a short one."""

    def __init__(self, members: np.ndarray) -> None:
        members = np.unique(members)
        self.starts = np.setdiff1d(members, members + 1, assume_unique=True)
        self._edges = np.sort(np.concatenate([self.starts, np.setdiff1d(members + 1, members, assume_unique=True)]))

    def hold(self, values: np.ndarray | list[int]) -> np.ndarray:
        return np.searchsorted(self._edges, values, "right") % 2 == 1


@dataclass(frozen=True)
class WindowRows:
    steps: range
    batches: Spans  # as `places_of` gives them
    collectives: Spans
    crossings: np.ndarray  # the times at which it entered these steps and left them, in turn
    near_passes: set[int]  # those with a batch in or near these steps
    trained_passes: set[int]  # and with a backward pass or a step
    stepped_passes: set[int]  # and that deliver from step to step, though no model call is credited to them
    has_work: bool
    goes_on: bool

    def first_batches(self) -> dict[int, int]:
        """By pass, for those that have a batch in these steps."""
        return dict(divmod(start, 2**32) for start in reversed(self.batches.starts.tolist()))

    def holds_batches(self, places: Iterable[tuple[int, int]]) -> np.ndarray:
        return self.batches.hold([pass_id * 2**32 + batch for pass_id, batch in places])

    def holds_times(self, times: Iterable[float]) -> np.ndarray:
        return np.searchsorted(self.crossings, list(times), "right") % 2 == 1


def _read(process: Process, table: str, steps: range, *columns: str) -> Columns:
    """The `time`, `step` and `place` of the rows in these steps, and some other columns."""
    names = ["time", "step", "pass_id", "batch", *columns]
    whole = pa.concat_tables([*process.chunks(table, names)] or [empty_table(table).select(names)]).combine_chunks()
    if table == "collectives":  # a row that leaves one has no step
        whole = whole.filter((pl.Series(whole["state"]) == "enter").to_arrow()).drop_columns("state")
    found = {"time": numbers(whole, "time"), "step": steps_of(whole), "place": places_of(whole)}
    found |= {name: pl.Series(whole[name]).to_numpy() for name in whole.column_names[4:]}
    is_kept = among(found["step"], steps)
    return {name: column[is_kept] for name, column in found.items()}


def _passes(places: np.ndarray) -> set[int]:
    return set(np.unique(places >> 32).tolist())


class _Surroundings:
    """The rows of some steps, and of those on either side."""

    def __init__(self, process: Process, steps: range) -> None:
        steps = widened(steps, READ_AHEAD_STEPS)
        if Preflight in process.kinds:  # its last rows have no step to be found by
            self.near, steps = process, range(steps.start, OPEN)
        else:
            self.near = process.near(steps)
        self.batches = _read(self.near, "batches", steps)
        self.calls = _read(self.near, "calls", steps, "matched")
        self.updates = _read(self.near, "updates", steps)
        self.collectives = _read(self.near, "collectives", steps, "collective", "state")

    def used_in(self, steps: range) -> np.ndarray:
        return self.calls["place"][self.calls["matched"] & among(self.calls["step"], steps)]

    def batches_of(self, steps: range) -> np.ndarray:
        """A batch belongs to the steps in which a model took it, or else to the one in which it was delivered."""
        places, delivered = self.batches["place"], self.batches["step"]
        is_taken = np.isin(places, self.used_in(range(OPEN)))
        is_own = np.where(is_taken, np.isin(places, self.used_in(steps)), among(delivered, steps))
        own, passes = _passes(places[is_own]), self.near.all(PassBegan)
        is_feeder = np.isin(places >> 32, [each.id for each in passes if each.feeds])
        is_needed = np.isin(places >> 32, [each.id for each in passes if own.intersection(each.feeds)])
        is_close = among(delivered, widened(steps, _FEEDER_STEPS))
        return places[np.where(is_feeder, is_needed & is_close, is_own)]

    def stepped_passes(self) -> set[int]:
        is_uncalled = ~np.isin(self.batches["place"] >> 32, self.calls["place"] >> 32)
        passes, steps = self.batches["place"][is_uncalled] >> 32, self.batches["step"][is_uncalled]
        order = np.argsort(passes, kind="stable")
        return set(passes[order][1:][(np.diff(passes[order]) == 0) & (np.diff(steps[order]) != 0)].tolist())

    def every(self, column: str) -> np.ndarray:
        return np.concatenate([each[column] for each in (self.batches, self.calls, self.updates, self.collectives)])

    def crossings_of(self, steps: range) -> np.ndarray:
        """A moment belongs to the step of the last row before it."""
        order = np.argsort(times := self.every("time"), kind="stable")
        is_inside = np.append(0 in steps, among(self.every("step")[order], steps))
        return np.append(-np.inf, times[order])[np.diff(is_inside, prepend=False)]


def rows_within(process: Process, steps: range) -> tuple[Process, WindowRows]:
    """The process with at least these rows, and which they are."""
    rows = _Surroundings(process, steps)
    # A job may read a whole pass into a list first.
    if unseen := _passes(np.setdiff1d(rows.used_in(steps), rows.batches["place"])):
        began = min([steps.start, *(each.step for each in process.all(PassBegan) if each.id in unseen)])
        rows = _Surroundings(process, range(began, steps.stop))
    batches, later_passes = rows.batches_of(steps), (each.step >= steps.stop for each in process.all(PassBegan))
    return rows.near, WindowRows(
        steps,
        Spans(batches),
        Spans(rows.collectives["collective"][among(rows.collectives["step"], steps)]),
        rows.crossings_of(steps),
        near_passes=_passes(rows.batches["place"]),
        trained_passes=_passes(rows.updates["place"]),
        stepped_passes=rows.stepped_passes(),
        has_work=len(batches) > 0 or any(among(each["step"], steps).any() for each in (rows.calls, rows.updates)),
        goes_on=bool((rows.every("step") >= steps.stop).any()) or any(later_passes),
    )

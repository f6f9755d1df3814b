"""One attempt of a job, with all its ranks: what a rule is given."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.events import EVENTS, Event, Gap
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.findings.wording import name_ranks
from ranktrace_analyzer.reading.arrow_stream import empty_table
from ranktrace_analyzer.reading.attempts import Attempt
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.processes import Process

_READ_AHEAD_BYTES = 8 * 2**20
_LARGE_TABLE_ROWS = 2**20


def _read_ahead[Derived](pieces: Iterator[Derived]) -> Iterator[Derived]:
    """Decompresses the next piece on another core while this one is worked on."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, pieces, None)
        while (piece := coming.result()) is not None:
            coming = reader.submit(next, pieces, None)
            yield piece


def _sharing_memory(column: pl.Series, held: Iterable[pl.Series]) -> pl.Series:
    """Many columns of a large table are all zeros, which take no memory until written, or equal to another."""
    if len(column) < _LARGE_TABLE_ROWS or not column.dtype.is_integer() or column.null_count():
        return column
    if column.min() == column.max() == 0:
        return pl.Series(column.name, np.zeros(len(column), column[:0].to_numpy().dtype))
    twins = (other for other in held if other.dtype == column.dtype and other.equals(column))
    return next(twins, column).alias(column.name)


class Run:
    def __init__(self, attempt: Attempt, statuses: Mapping[str, int | None], layout: Mapping[str, int] | None) -> None:
        self.world = attempt.world
        self.processes = dict(sorted(attempt.ranks.items()))
        self.helpers = attempt.helpers
        self.ranks = list(self.processes)
        self.started = attempt.started
        self.info = self.processes[self.ranks[0]].info
        self.window = self.processes[self.ranks[0]].window  # the steps that were read, if not all
        self.stated_layout = dict(layout or self.info.layout)
        # The exit status of each launch that ran these ranks; None while it runs, or if it was killed itself.
        self.statuses = {launch: statuses[launch] for launch in attempt.launches if launch in statuses}
        self.is_last = True  # no later attempt shares its launch
        self.is_excerpt = False  # from a bundle that was cut to size
        self.earlier: list[Run] = []  # runs that this one may have resumed
        self.named_earlier = False  # the user said that it did
        self.is_redacted = self.info.redacted  # it holds no text, and no number of the job's data
        self.has_values = not self.is_redacted  # its digests show which samples, rows and values are equal
        self.digest_key = self.info.keyed  # a bundle of format 1 renamed them
        self.carried: dict[str, list[Outcome]] = {}  # by rule: what it said of the trace, and cannot say of this
        self.as_bundle: Run | None = None  # set where the outcomes are to be shared
        self._cache: dict[Any, Any] = {}

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        """Every rank's events of one kind, each with its `rank` and `time`."""
        if kind not in self._cache:
            processes = self.processes.items()
            self._cache[kind] = [changed(event, rank=rank) for rank, own in processes for event in own.all(kind)]
        return self._cache[kind]

    def events(self, kind: str) -> list[dict[str, Any]]:
        """The same as dicts, by the kind's name."""
        events = self.all(EVENTS[kind]) if kind in EVENTS else []
        return [json.loads(json.dumps(event, default=vars)) for event in events]

    def with_processes(self, ranks: dict[int, Process]) -> Run:
        return Run(Attempt(self.world, ranks, self.helpers), self.statuses, self.stated_layout)

    def chunks(self, table: str, *columns: str) -> Iterator[tuple[int, pa.Table]]:
        """A rank and a piece of its table, in the order written. For tables that are too large to hold."""
        names, processes = columns or BARE[table].names, self.processes.items()
        pieces = ((rank, chunk) for rank, process in processes for chunk in process.chunks(table, names))
        is_large = sum(process.table_sizes.get(table, 0) for _, process in processes) > _READ_AHEAD_BYTES
        return _read_ahead(pieces) if is_large else pieces

    def read(self, table: str, *columns: str) -> pl.DataFrame:
        """Some columns of a table, or all, for every rank and with a `rank` column. Nothing is kept."""
        names = list(columns or BARE[table].names)
        pieces = list(self.chunks(table, *names))
        whole = pa.concat_tables([chunk for _, chunk in pieces] or [empty_table(table).select(names)])
        ranks = np.repeat(np.array([rank for rank, _ in pieces], np.int32), [len(chunk) for _, chunk in pieces])
        del pieces
        converted = [pl.Series("rank", ranks)]
        for name in names:  # one at a time, so that the table is never held twice
            converted.append(pl.Series(name, whole[name].combine_chunks()))
            whole = whole.drop_columns([name])
        return pl.DataFrame(converted)

    def table(self, table: str, *columns: str) -> pl.DataFrame:
        """As `read`, but each column is read only once."""
        held: dict[str, pl.Series] = self._cache.setdefault(("table", table), {})
        names = columns or BARE[table].names
        if unread := [name for name in names if name not in held]:
            for column in self.read(table, *unread):
                held[column.name] = _sharing_memory(column, held.values())
            pa.default_memory_pool().release_unused()
        return pl.DataFrame([held[name] for name in ("rank", *names)])

    @property
    def has_losses(self) -> bool:
        return any(process.table_sizes.get("losses") for process in self.processes.values())

    def shares_digests(self, other: Run) -> bool:
        """Whether equal samples have equal digests in both."""
        is_alike = (self.digest_key, self.info.contents) == (other.digest_key, other.info.contents)
        return self.has_values and other.has_values and is_alike

    def forget_table(self, table: str) -> None:
        self._cache.pop(("table", table), None)

    def forget(self) -> None:
        """Free all that was read or derived. It is computed afresh when it is next asked for."""
        self._cache.clear()
        pa.default_memory_pool().release_unused()

    @functools.cached_property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.world) if rank not in self.processes]

    @functools.cached_property
    def gaps(self) -> list[str]:
        """What is unknown of the middle of the run. With any, the absence of a fact proves nothing."""
        return self._unrecorded or (["only some of its steps were read"] if self.window is not None else [])

    @functools.cached_property
    def _unrecorded(self) -> list[str]:
        if self.is_excerpt:
            return ["the bundle was cut to size"]
        hooks = sorted({hook for process in self.processes.values() for hook in process.info.missing_hooks})
        found = [f"these hooks could not be installed: {', '.join(hooks)}"] if hooks else []
        if events := self.all(Gap):
            first, ranks = events[0], name_ranks({event.rank for event in events})
            found.append(f"the recording has a gap on {ranks} ({first.where}: {first.cause})")
        return found

    @functools.cached_property
    def doubts(self) -> list[str]:
        """Why finding nothing in this run would not make it clean."""
        found = [f"the trace lacks {name_ranks(self.missing_ranks)} of {self.world}"] if self.missing_ranks else []
        if cut := [rank for rank, process in self.processes.items() if process.cut]:
            found.append(f"files of {name_ranks(cut)} are cut short")
        if open_ranks := [rank for rank, process in self.processes.items() if not process.ended and not process.cut]:
            found.append(f"the trace of {name_ranks(open_ranks)} has no end: still running, killed, or cut short")
        if not any(process.table_sizes.get("batches") for process in self.processes.values()):
            found.append("no batch was recorded")
        return found + self._unrecorded


def derived[Derived](function: Callable[..., Derived]) -> Callable[..., Derived]:
    """Compute `function(run, *arguments)` once for each run."""

    @functools.wraps(function)
    def cached(run: Run, *arguments: Any) -> Derived:
        key = (function, *arguments)
        if key not in run._cache:
            run._cache[key] = function(run, *arguments)
        return run._cache[key]

    return cached

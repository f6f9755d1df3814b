"""What one process wrote: its events, and as much of its tables as the events vouch for."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.events import EVENTS, KINDS, End, Event, ProcessInfo, to_json
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.reading.events import changed, parse_event
from ranktrace_analyzer.reading.events import parse_json as parse_json
from ranktrace_analyzer.reading.migrations import migrate
from ranktrace_analyzer.reading.sources import Source
from ranktrace_analyzer.reading.stored.contents import Extent, open_contents

RowFilter = Callable[[pa.Table], np.ndarray]

_STEPPED = ("batches", "calls", "updates")


class Process:
    """One process's events and tables. Subclasses read them from files, or change another's as they are read."""

    info: ProcessInfo
    folder: str  # within its trace
    cut: bool  # some file ends before the events say that it does
    table_sizes: dict[str, int]
    last_time: float
    kinds: list[type[Event]]  # of the events that it holds
    window: range | None = None  # the steps that it was cut to, if any

    @property
    def ended(self) -> bool:
        return End in self.kinds

    @property
    def last_step(self) -> int | None:
        """The step that was in progress at its latest batch, call or update."""
        raise NotImplementedError

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        raise NotImplementedError

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        """`where` picks rows by their `pass_id` and `batch`."""
        raise NotImplementedError

    def near(self, steps: range) -> Process:
        """The same process, whose tables hold at least every row that was written for these steps."""
        return self

    def event_rows(self) -> list[tuple[float, str, str]]:
        """The `events` table."""
        return [(event.time, KINDS[kind], to_json(event)) for kind in self.kinds for event in self.all(kind)]


class ProcessView(Process):
    """Another process, until a subclass changes something."""

    def __init__(self, inner: Process) -> None:
        self.inner, self.info, self.kinds = inner, inner.info, inner.kinds
        self.folder, self.window = inner.folder, inner.window
        self.cut, self.table_sizes, self.last_time = inner.cut, inner.table_sizes, inner.last_time

    @property
    def last_step(self) -> int | None:
        return self.inner.last_step

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return self.inner.all(kind)

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        return self.inner.chunks(table, columns, where)


class StoredProcess(Process):
    """With the `extent` of an earlier opening, it holds the same as that did, whatever the job has written since."""

    def __init__(self, source: Source, folder: str, extent: Extent | None = None) -> None:
        self.source, self.folder = source, folder
        self._contents = contents = open_contents(source, folder, extent)
        self._pieces = contents.pieces  # those that it reads
        self._parsed: dict[type, list[Any]] = {}
        self.extent, self.cut, self.is_at_rest = contents.extent, contents.extent.cut, contents.is_at_rest
        self.table_sizes, self.last_time = contents.table_sizes, contents.last_time
        self.kinds = [EVENTS[kind] for kind in contents.kinds if kind in EVENTS]
        if identities := self.all(ProcessInfo):
            # A library may clear the launcher's variables as it shuts down.
            joined = next((each for each in identities if each.in_group), identities[-1])
            self.info = changed(identities[-1], run=joined.run, master=joined.master)

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind not in self._parsed:
            texts = self._contents.events(KINDS[kind], self._pieces)
            self._parsed[kind] = [self._parse(kind, *entry) for entry in texts]
        return self._parsed[kind]

    def event_rows(self) -> list[tuple[float, str, str]]:
        contents = self._contents
        return [(time, kind, text) for kind in contents.kinds for time, text in contents.events(kind, self._pieces)]

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        read = list(dict.fromkeys([*columns, "pass_id", "batch"] if where else columns))
        for chunk in self._contents.chunks(table, read, self._pieces):
            if where is None:
                yield chunk
            elif (chosen := where(chunk)).any():
                yield chunk.filter(pl.Series(chosen).to_arrow()).select(list(columns))

    def near(self, steps: range) -> StoredProcess:
        view = copy.copy(self)
        view._pieces, view._parsed = self._contents.near(steps), {}
        return view

    @property
    def last_step(self) -> int | None:
        pieces, count = self._contents.pieces, 0
        while True:  # from the end, twice as far each time
            latest = []
            for table in _STEPPED:
                for chunk in self._contents.chunks(table, ["time", "step"], pieces[max(len(pieces) - count, 0) :]):
                    latest += pl.DataFrame(chunk).filter(pl.col("step") != NO_STEP).drop_nulls().tail(1).rows()
            if latest or count >= len(pieces):
                return max(latest)[1] if latest else None
            count = 2 * count + 1

    def _parse[Kind: Event](self, kind: type[Kind], time: float, text: str) -> Kind:
        event = parse_event(kind, text, self._contents.events_path)
        migrate(self._contents.format, event)
        event.time = time
        return event

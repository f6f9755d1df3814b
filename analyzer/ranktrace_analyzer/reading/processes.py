"""What one process wrote: its events, and as much of its tables as the events vouch for."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.events import EVENTS, KINDS, End, Event, ProcessInfo, to_json
from ranktrace.format.tables import FORMAT_VERSION, NO_STEP
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.arrow_stream import read_chunks
from ranktrace_analyzer.reading.events import WrongKeyError, changed, read_event
from ranktrace_analyzer.reading.migrations import check_format, migrate
from ranktrace_analyzer.reading.sources import Source

RowFilter = Callable[[pa.Table], np.ndarray]


def parse_json(text: str | bytes | None, where: str) -> dict[str, Any]:
    if text is not None and len(text) > limits.LARGEST_JSON:
        raise RanktraceError(f"{where} is damaged: it holds more than {limits.LARGEST_JSON // limits.MIB} MiB of JSON")
    try:
        value = json.loads(text or "")
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, dict):
        raise RanktraceError(f"{where} is damaged: it holds JSON that is broken or nested too deeply")
    return value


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

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return self.inner.all(kind)

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        return self.inner.chunks(table, columns, where)


class StoredProcess(Process):
    def __init__(self, source: Source, folder: str) -> None:
        self.source, self.folder = source, folder
        self.cut, self.table_sizes, self.last_time = False, {}, 0.0
        self.rests_with: dict[str, int] | None = None  # the sizes of its tables when it last came to rest
        self._parsed: dict[type, list[Any]] = {}
        self._texts: dict[str, list[tuple[float, str]]] = {}
        self._format = FORMAT_VERSION
        self._load_events()
        self.kinds = [EVENTS[kind] for kind in self._texts if kind in EVENTS]
        if identities := self.all(ProcessInfo):
            # A library may clear the launcher's variables as it shuts down.
            joined = next((each for each in identities if each.in_group), identities[-1])
            self.info = changed(identities[-1], run=joined.run, master=joined.master)

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        if kind not in self._parsed:
            self._parsed[kind] = [self._parse(kind, *entry) for entry in self._texts.get(KINDS[kind], ())]
        return self._parsed[kind]

    @property
    def last_step(self) -> int | None:
        """The step that was in progress at its latest batch, call or update."""
        latest = []
        for table in ("batches", "calls", "updates"):
            for chunk in self.chunks(table, ["time", "step"]):
                latest += pl.DataFrame(chunk).filter(pl.col("step") != NO_STEP).drop_nulls().tail(1).rows()
        return max(latest)[1] if latest else None

    @property
    def is_at_rest(self) -> bool:
        """Whether its last `resting` event vouches for every byte of its tables."""
        sizes = {
            table: size for table in BARE if table != "events" and (size := self.source.sizes.get(self._path(table)))
        }
        return sizes == self.rests_with

    def event_rows(self) -> list[tuple[float, str, str]]:
        return [(time, kind, text) for kind, own in self._texts.items() for time, text in own]

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        if size := self.table_sizes.get(table):
            read = list(dict.fromkeys([*columns, "pass_id", "batch"] if where else columns))
            for chunk in read_chunks(self.source, self._path(table), table, read, size):
                if where is None:
                    yield chunk
                elif (chosen := where(chunk)).any():
                    yield chunk.filter(pl.Series(chosen).to_arrow()).select(list(columns))

    def _parse[Kind: Event](self, kind: type[Kind], time: float, text: str) -> Kind:
        path = self._path("events")
        try:
            event = read_event(kind, parse_json(text, path))
        except WrongKeyError as key:
            raise RanktraceError(f"{path} is damaged: a `{KINDS[kind]}` event has no possible `{key}`") from None
        migrate(self._format, event)
        event.time = time
        return event

    def _path(self, table: str) -> str:
        return f"{self.folder}/{table}.arrow".lstrip("/")

    def _load_events(self) -> None:
        path = self._path("events")
        chunks = list(read_chunks(self.source, path, "events", BARE["events"].names, self.source.sizes[path]))
        if not chunks:
            return
        events = pl.DataFrame(pa.concat_tables(chunks)).drop_nulls()
        kinds, texts = events["kind"], events["data"]
        for text in texts.filter(kinds == "process").head(1):
            self._format = check_format(parse_json(text, path).get("format"), path)
        last = -1
        for last in (kinds == "flush").arg_true().reverse():
            sizes = parse_json(texts[last], path)
            if not all(table.isidentifier() and type(size) is int for table, size in sizes.items()):
                raise RanktraceError(f"{path} is damaged: it lists a file that no trace has")
            sizes = {table: size for table, size in sizes.items() if table in BARE}  # a later release may add tables
            if all(self.source.sizes.get(self._path(table), 0) >= size for table, size in sizes.items()):
                self.table_sizes = sizes
                break
            self.cut = True
        else:
            # Who the process was is known even if none of its tables can be trusted.
            events, last = events.filter(kinds == "process"), len(events)
        events = events.head(last + 1)
        for rest in (events["kind"] == "resting").arg_true().tail(1):
            for text in events[rest:].filter(kind="flush")["data"].head(1):
                self.rests_with = parse_json(text, path)
        self.last_time = events["time"][-1] if len(events) else 0.0
        for time, kind, text in events.filter(events["kind"] != "flush").iter_rows():
            self._texts.setdefault(kind, []).append((time, text))

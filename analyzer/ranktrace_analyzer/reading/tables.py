"""The tables of some ranks: of a whole run, or of the share of it that one task reads."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace_analyzer.reading.arrow_stream import empty_table
from ranktrace_analyzer.reading.processes import Process, ProcessView, RowFilter, StoredProcess
from ranktrace_analyzer.reading.sources import Source

_READ_AHEAD_BYTES = 8 * 2**20
BLOCK_BYTES = 8 * 2**20


def _read_ahead[Derived](pieces: Iterator[Derived]) -> Iterator[Derived]:
    """Decompresses the next piece on another core while this one is worked on."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, pieces, None)
        while (piece := coming.result()) is not None:
            coming = reader.submit(next, pieces, None)
            yield piece


def _ranks_of(pieces: list[tuple[int, pa.Table]]) -> pl.Series:
    ranks = np.array([rank for rank, _ in pieces], np.int32)
    return pl.Series("rank", np.repeat(ranks, [len(chunk) for _, chunk in pieces]))


def _joined(pieces: list[tuple[int, pa.Table]]) -> pl.DataFrame:
    table = pa.concat_tables([chunk for _, chunk in pieces]).combine_chunks()
    return pl.DataFrame(table).with_columns(_ranks_of(pieces))


class _Reopened(Process):
    """The tables of a stored process, with none of what was read of them."""

    def __init__(self, process: StoredProcess) -> None:
        self.folder, self.table_sizes = process.folder, process.table_sizes
        self._path, self._extent = process.source.path.absolute(), process.extent

    @functools.cached_property
    def _stored(self) -> StoredProcess:
        return StoredProcess(Source(self._path, only=self.folder), self.folder, self._extent)

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        return self._stored.chunks(table, columns, where)


def _for_elsewhere(process: Process) -> Process:
    """What gives the same tables on another machine."""
    if isinstance(process, StoredProcess):
        return _Reopened(process)
    if not isinstance(process, ProcessView):
        return process
    if type(process).chunks is ProcessView.chunks:  # one that changes only events may hold the whole run
        return _for_elsewhere(process.inner)
    view = copy.copy(process)
    view.inner = _for_elsewhere(process.inner)
    return view


class Tables:
    def __init__(self, processes: Mapping[int, Process]) -> None:
        self.processes = dict(sorted(processes.items()))
        self.ranks = list(self.processes)
        self._cache: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, ({rank: _for_elsewhere(process) for rank, process in self.processes.items()},)

    def size_of(self, tables: Iterable[str]) -> int:
        """In bytes, as stored."""
        return sum(process.table_sizes.get(table, 0) for table in tables for process in self.processes.values())

    def chunks(self, table: str, *columns: str) -> Iterator[tuple[int, pa.Table]]:
        """A rank and a piece of its table, in the order written. For tables that are too large to hold."""
        names, processes = columns or BARE[table].names, self.processes.items()
        pieces = ((rank, chunk) for rank, process in processes for chunk in process.chunks(table, names))
        return _read_ahead(pieces) if self.size_of([table]) > _READ_AHEAD_BYTES else pieces

    def blocks(self, table: str, *columns: str) -> Iterator[pl.DataFrame]:
        """Chunks with a `rank` column. Small ones are joined, so that a thousand tiny ranks cost as little as one."""
        pieces: list[tuple[int, pa.Table]] = []
        size = 0
        for rank, chunk in self.chunks(table, *columns):
            pieces.append((rank, chunk))
            size += chunk.get_total_buffer_size()
            if size >= BLOCK_BYTES:
                yield _joined(pieces)
                pieces, size = [], 0
        if pieces:
            yield _joined(pieces)

    def read(self, table: str, *columns: str) -> pl.DataFrame:
        """Some columns of a table, or all, for every rank and with a `rank` column. Nothing is kept."""
        names = list(columns or BARE[table].names)
        pieces = list(self.chunks(table, *names))
        whole = pa.concat_tables([chunk for _, chunk in pieces] or [empty_table(table).select(names)])
        converted = [_ranks_of(pieces)]
        del pieces
        for name in names:  # one at a time, so that the table is never held twice
            converted.append(pl.Series(name, whole[name].combine_chunks()))
            whole = whole.drop_columns([name])
        return pl.DataFrame(converted)

    def table(self, table: str, *columns: str) -> pl.DataFrame:
        """As `read`, but each column is read only once."""
        held: dict[str, pl.Series] = self._cache.setdefault(("table", table), {})
        names = columns or BARE[table].names
        if unread := [name for name in names if name not in held]:
            held |= {column.name: column for column in self.read(table, *unread)}
        return pl.DataFrame([held[name] for name in ("rank", *names)])

    def forget_table(self, table: str) -> None:
        self._cache.pop(("table", table), None)

    def forget(self) -> None:
        """Free all that was read or derived. It is computed afresh when it is next asked for."""
        self._cache.clear()
        pa.default_memory_pool().release_unused()


def derived[Derived](function: Callable[..., Derived]) -> Callable[..., Derived]:
    """Compute `function(run, *arguments)` once for each run, or share of one."""

    @functools.wraps(function)
    def cached(run: Tables, *arguments: Any) -> Derived:
        key = (function, *arguments)
        if key not in run._cache:
            run._cache[key] = function(run, *arguments)
        return run._cache[key]

    return cached

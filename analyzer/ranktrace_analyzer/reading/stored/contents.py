"""One process's pieces and journal, as they were at one moment."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.events import Piece
from ranktrace.format.ranges import batch_ranges, step_range
from ranktrace.format.tables import FORMAT_VERSION
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.events import parse_event, parse_json
from ranktrace_analyzer.reading.migrations import check_format
from ranktrace_analyzer.reading.sources import Source, VanishedError
from ranktrace_analyzer.reading.stored.index import Index, as_runs
from ranktrace_analyzer.reading.stored.journals import Journal, read_journal
from ranktrace_analyzer.reading.stored.logs import COLUMNS, SAMPLED, EventLog, by_kind
from ranktrace_analyzer.reading.stored.tables import TableFiles

_STEPLESS = ("views", "sources", "records")
_FIRST_BATCHES = 16  # of a pass, in which the recorder looks most closely at what the loss is given
_MOST_TRIES = 8


class Extent(NamedTuple):
    events_size: int
    pieces: int
    cut: bool  # some file ends before the events say that it does
    journal: Journal | None


class Contents:
    """Where methods take `pieces`, those are ascending numbers. The journal is always read."""

    def __init__(self, source: Source, folder: str, extent: Extent | None) -> None:
        self._source = source
        self._files = {table: TableFiles(source, folder, table) for table in BARE}
        self.events_path = path = self._files["events"].path
        size = extent.events_size if extent else self._files["events"].size
        self._log = log = source.logs.get(folder, EventLog()).continued(self._files["events"], size)
        source.logs[folder] = log
        self.format = FORMAT_VERSION
        for _, _, text in log.held.get("process", [])[:1]:
            self.format = check_format(parse_json(text, path).get("format"), path)
        self._flushes = log.held.get("flush", [])
        count = extent.pieces if extent else self._count_whole_pieces()
        self.pieces, self.table_sizes = np.arange(count), self._sizes(count)
        described = self._read_events("piece", self.pieces[-1:])
        last = parse_event(Piece, described[0][1], path) if described else None
        self.extent = extent or Extent(size, count, count < len(self._flushes), _journal_after(last, source, folder))
        journal = self.extent.journal
        self.is_at_rest = not self.extent.cut and last is not None and (journal or last).is_resting
        # Who the process was is known even if none of its tables can be trusted.
        kinds = [kind for kind, piece in log.firsts.items() if piece < count or (kind == "process" and not count)]
        timed = self._flushes[:count] or log.held.get("process")
        self.last_time = journal.time if journal else timed[-1][1] if timed else 0.0
        self._latest = by_kind(journal.chunks(source, "events", COLUMNS)) if journal else {}
        self.kinds = [kind for kind in dict.fromkeys([*kinds, *self._latest]) if kind not in ("flush", "piece")]
        for table, (compressed, _) in journal.streams.items() if journal else ():
            if table != "events":
                self.table_sizes[table] = self.table_sizes.get(table, 0) + len(compressed)

    def events(self, kind: str, pieces: np.ndarray) -> list[tuple[float, str]]:
        """Their times and their JSON. Only of sampled kinds are other pieces left out."""
        if kind not in self.kinds:
            return []
        if kind == "loss" and len(pieces) < len(self.pieces):
            pieces = self._index.with_beginnings(np.append(pieces, len(self.pieces)), _FIRST_BATCHES)[:-1]
        if kind in SAMPLED:
            stored = self._read_events(kind, pieces)
        else:
            count = len(self.pieces)
            stored = [(time, text) for piece, time, text in self._log.held.get(kind, ()) if piece < count or not count]
        return stored + [(time, text) for _, time, text in self._latest.get(kind, ())]

    def chunks(self, table: str, columns: Sequence[str], pieces: np.ndarray) -> Iterator[pa.Table]:
        if not self.table_sizes.get(table):
            return
        for run in as_runs(self.pieces if table in _STEPLESS else pieces):
            start, end = (self._sizes(count).get(table, 0) for count in (run.start, run.stop))
            yield from self._files[table].chunks(columns, start, end)
        if journal := self.extent.journal:
            yield from journal.chunks(self._source, table, columns)

    def near(self, steps: range) -> np.ndarray:
        """The pieces that may hold rows of these steps."""
        return np.intersect1d(self._index.near(steps), self.pieces) if len(self._log.index.starts) else self.pieces

    @functools.cached_property
    def _index(self) -> Index:
        """The journal counts as one more piece."""
        batches = []
        for table in (table for table in self.table_sizes if table not in _STEPLESS):
            columns = [name for name in ("step", "pass_id", "batch") if name in BARE[table].names]
            for chunk in self.chunks(table, columns, self.pieces[:0]):
                batches += [(table, batch) for batch in chunk.combine_chunks().to_batches()]
        journal = Piece(0, 0, step_range(batches), batch_ranges(batches), False)
        return self._log.index.head(len(self.pieces)).followed_by([journal])

    def _read_events(self, kind: str, pieces: np.ndarray) -> list[tuple[float, str]]:
        log = self._log
        found: list[tuple[int, float, str]] = []
        for run in as_runs(pieces[pieces < log.held_from]):
            start, end = log.index.starts[[run.start, run.stop]].tolist()
            found += by_kind(self._files["events"].chunks(COLUMNS, start, end)).get(kind, ())
        held = set(pieces[pieces >= log.held_from].tolist())
        found += (event for event in log.held.get(kind, ()) if event[0] in held)
        return [(time, text) for _, time, text in found]

    def _sizes(self, pieces: int) -> dict[str, int]:
        """Of each table, after so many pieces."""
        sizes = parse_json(self._flushes[pieces - 1][2], self.events_path) if pieces else {}
        if not all(table.isidentifier() and type(size) is int for table, size in sizes.items()):
            raise RanktraceError(f"{self.events_path} is damaged: it lists a file that no trace has")
        # A later release may add tables.
        return {table: size for table, size in sizes.items() if table in BARE and table != "events"}

    def _count_whole_pieces(self) -> int:
        for pieces in range(len(self._flushes), 0, -1):
            if all(self._files[table].size >= size for table, size in self._sizes(pieces).items()):
                return pieces
        return 0


def _journal_after(piece: Piece | None, source: Source, folder: str) -> Journal | None:
    return read_journal(source, folder, piece.flushes) if piece else None


def open_contents(source: Source, folder: str, extent: Extent | None) -> Contents:
    """If a running job has changed the folder since it was listed, it is listed again."""
    for _ in range(_MOST_TRIES):
        listed = source.files_in(folder)
        try:
            contents = Contents(source, folder, extent)
        except VanishedError:
            source.list_again(folder)
            continue
        if contents.extent.cut:
            source.list_again(folder)
        if extent or source.files_in(folder) == listed:
            return contents
    return Contents(source, folder, extent)

"""One process's pieces and journal, as they were at one moment."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.events import Piece
from ranktrace.format.ranges import batch_ranges, step_range
from ranktrace.format.tables import FORMAT_VERSION
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.arrow_stream import empty_table
from ranktrace_analyzer.reading.events import parse_event, parse_json
from ranktrace_analyzer.reading.migrations import check_format
from ranktrace_analyzer.reading.sources import Source, VanishedError
from ranktrace_analyzer.reading.stored.journals import Journal, read_journal
from ranktrace_analyzer.reading.stored.tables import TableFiles

_EVENT_COLUMNS = BARE["events"].names
_STEPLESS = ("views", "sources", "records")
# These come all through a run, and each is about one step.
_SAMPLED = ("scoring", "gradients", "attention", "contrast")
_MOST_TRIES = 8


class Extent(NamedTuple):
    events_size: int
    pieces: int
    cut: bool  # some file ends before the events say that it does
    journal: Journal | None


def _frame(chunks: Iterator[pa.Table]) -> pl.DataFrame:
    return pl.DataFrame(pa.concat_tables([empty_table("events"), *chunks])).drop_nulls()


class Contents:
    def __init__(self, source: Source, folder: str, extent: Extent | None) -> None:
        self._source = source
        self._files = {table: TableFiles(source, folder, table) for table in BARE}
        self.events_path = path = self._files["events"].path
        events_size = extent.events_size if extent else self._files["events"].size
        events = _frame(self._files["events"].chunks(_EVENT_COLUMNS, 0, events_size, is_whole=False))
        self.format = FORMAT_VERSION
        for text in events.filter(kind="process")["data"].head(1):
            self.format = check_format(parse_json(text, path).get("format"), path)
        is_flush = pl.col("kind") == "flush"
        events = events.with_columns(piece=is_flush.cum_sum() - is_flush)
        self._flushes = events.filter(is_flush)["data"]
        self.pieces = extent.pieces if extent else self._count_whole_pieces()
        cut = extent.cut if extent else self.pieces < len(self._flushes)
        # Who the process was is known even if none of its tables can be trusted.
        events = events.filter(pl.col("piece") < self.pieces) if self.pieces else events.filter(kind="process")
        self._descriptions = events.filter(kind="piece")["data"]
        last = next((parse_event(Piece, text, path) for text in self._descriptions.tail(1)), None)
        journal = extent.journal if extent else None
        if last and not extent:
            journal = read_journal(source, folder, last.flushes)
        self.extent = Extent(events_size, self.pieces, cut, journal)
        self.last_time = events["time"][-1] if len(events) else 0.0
        self.table_sizes = self._sizes(self.pieces)
        self.is_at_rest = not cut and last is not None and (journal or last).is_resting
        if journal:
            self.last_time = journal.time
            for table, (compressed, _) in journal.streams.items():
                if table != "events":
                    self.table_sizes[table] = self.table_sizes.get(table, 0) + len(compressed)
            later = _frame(journal.chunks(source, "events", _EVENT_COLUMNS))
            events = pl.concat([events, later.with_columns(piece=pl.lit(self.pieces, events["piece"].dtype))])
        self._events = events.filter(~pl.col("kind").is_in(["flush", "piece"]))
        self.kinds: list[str] = self._events["kind"].unique(maintain_order=True).to_list()

    def events(self, kind: str, pieces: list[range]) -> list[tuple[float, str]]:
        """Their times and their JSON. Only of sampled kinds are other pieces left out."""
        if kind not in self.kinds:
            return []
        events = self._events.filter(kind=kind)
        if kind in _SAMPLED and pieces != [range(self.pieces)]:
            events = events.filter(pl.col("piece").is_in([self.pieces, *(at for run in pieces for at in run)]))
        return events.select("time", "data").rows()

    def chunks(self, table: str, columns: Sequence[str], pieces: list[range]) -> Iterator[pa.Table]:
        """The rows of these pieces, and of the journal."""
        if not self.table_sizes.get(table):
            return
        for run in [range(self.pieces)] if table in _STEPLESS else pieces:
            start, end = (self._sizes(count).get(table, 0) for count in (run.start, run.stop))
            yield from self._files[table].chunks(columns, start, end)
        if journal := self.extent.journal:
            yield from journal.chunks(self._source, table, columns)

    @functools.cached_property
    def index(self) -> list[Piece]:
        """Of each piece, and then of the journal. Empty if the pieces are not described."""
        if len(self._descriptions) != self.pieces:
            return []
        batches = []
        for table in (table for table in self.table_sizes if table not in _STEPLESS):
            columns = [name for name in ("step", "pass_id", "batch") if name in BARE[table].names]
            for chunk in self.chunks(table, columns, []):
                batches += [(table, batch) for batch in chunk.combine_chunks().to_batches()]
        described = [parse_event(Piece, text, self.events_path) for text in self._descriptions]
        return [*described, Piece(0, step_range(batches), batch_ranges(batches), False)]

    def _sizes(self, pieces: int) -> dict[str, int]:
        """Of each table, after so many pieces."""
        sizes = parse_json(self._flushes[pieces - 1], self.events_path) if pieces else {}
        if not all(table.isidentifier() and type(size) is int for table, size in sizes.items()):
            raise RanktraceError(f"{self.events_path} is damaged: it lists a file that no trace has")
        # A later release may add tables.
        return {table: size for table, size in sizes.items() if table in BARE and table != "events"}

    def _count_whole_pieces(self) -> int:
        for pieces in range(len(self._flushes), 0, -1):
            if all(self._files[table].size >= size for table, size in self._sizes(pieces).items()):
                return pieces
        return 0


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

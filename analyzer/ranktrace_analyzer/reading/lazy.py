"""A table of a trace as a LazyFrame, which reads only the columns that a query uses, a piece at a time."""

from collections.abc import Iterator, Sequence

import polars as pl
from polars.io.plugins import register_io_source

from ranktrace.format.arrow import BARE
from ranktrace_analyzer.reading.arrow_stream import empty_table
from ranktrace_analyzer.reading.run import Run

_ADDED = {"attempt": pl.Int32(), "rank": pl.Int32()}


def _events(run: Run) -> Iterator[tuple[int, pl.DataFrame]]:
    schema = {"time": pl.Float64, "kind": pl.String, "data": pl.String}
    for rank, process in run.processes.items():
        yield rank, pl.DataFrame(sorted(process.event_rows()), schema, orient="row")


def scan_table(attempts: Sequence[Run], table: str) -> pl.LazyFrame:
    schema = pl.Schema([*_ADDED.items(), *pl.DataFrame(empty_table(table)).schema.items()])

    def read(
        columns: list[str] | None, predicate: pl.Expr | None, rows: int | None, batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = columns or schema.names()
        stored = [name for name in wanted if name not in _ADDED] or BARE[table].names[:1]
        for attempt, run in enumerate(attempts, 1):
            for rank, chunk in _events(run) if table == "events" else run.chunks(table, *stored):
                frame = pl.DataFrame(chunk).with_columns(attempt=pl.lit(attempt, pl.Int32), rank=pl.lit(rank, pl.Int32))
                if rows is not None:
                    frame = frame.head(rows)
                    rows -= len(frame)
                yield (frame if predicate is None else frame.filter(predicate)).select(wanted)
                if rows == 0:
                    return

    return register_io_source(read, schema=schema)

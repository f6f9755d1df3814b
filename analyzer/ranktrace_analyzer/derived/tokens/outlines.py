"""Many delivered samples as short texts, with every turn and trained span. Rows are worked on a chunk at a time."""

import functools
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.tables import BLANK
from ranktrace_analyzer.derived.tokens.rows import Rows, rows_of
from ranktrace_analyzer.derived.tokens.strips import Parts, decoder, parts_of, reading_of, side_of, unread_strip
from ranktrace_analyzer.findings.evidence import Strip
from ranktrace_analyzer.findings.timeline import Passage
from ranktrace_analyzer.reading.run import Run

PLACE = ("rank", "pass_id", "batch", "slot")
_SHOWN_TOKENS, _SHOWN_EDGES = 256, 32


def _holds_any(batches: pl.DataFrame, chunk: pa.Table) -> np.ndarray:
    """A chunk is taken whole or not at all: redaction judges by most of its rows what the template wrote."""
    held = pl.DataFrame(chunk.select(batches.columns)).join(batches, batches.columns, "semi")
    return np.full(len(chunk), len(held) > 0)


def _rows_at(run: Run, deliveries: pl.DataFrame) -> Iterator[Rows]:
    for (rank,), own in deliveries.group_by("rank", maintain_order=True):
        is_wanted = functools.partial(_holds_any, own.select("pass_id", "batch"))
        for chunk in run.processes[rank].chunks("sequences", BARE["sequences"].names, is_wanted):
            frame = pl.DataFrame(chunk).with_columns(rank=pl.lit(rank, pl.Int32))
            frame = frame.join(own, PLACE, "semi", maintain_order="left")
            for (pass_id,), part in frame.group_by("pass_id", maintain_order=True):
                yield from rows_of(part, *reading_of(run, rank, pass_id))


def _visible(row: Parts) -> np.ndarray:
    """Its ids. Of a long row, only those around its ends and the first edges of its turns and trained spans."""
    size = len(row.ids)
    if size <= _SHOWN_TOKENS:
        return row.ids
    inner = np.flatnonzero(np.diff(row.turn) | np.diff(row.trained))[:_SHOWN_EDGES] + 1
    reach, is_shown = _SHOWN_TOKENS // (2 * len(inner) + 2), np.zeros(size, bool)
    for edge in (0, *inner, size):
        is_shown[max(edge - reach, 0) : edge + reach] = True
    return np.where(is_shown, row.ids, BLANK)


def outlines(run: Run, deliveries: pl.DataFrame) -> Iterator[tuple[tuple[int, ...], Passage]]:
    """The `PLACE` of some deliveries, with each of their rows."""
    for rows in _rows_at(run, deliveries):
        parts, texts = parts_of(rows) if rows.has_tokens else None, decoder(run, rows.vocabulary)
        has_labels = rows.column("label_kind") > 0
        for at, place in enumerate(rows.frame.select(PLACE).iter_rows()):
            start, end, title = int(rows.start[at]), int(rows.end[at]), side_of(rows, at)
            if parts is None:
                strip = unread_strip(title, end - start)
            else:
                row = parts.between(start, end)
                strip = Strip(title, row.as_tokens(texts, _visible(row)))
            yield place, Passage(strip, end - start, int(rows.targets[at]) if has_labels[at] else None)

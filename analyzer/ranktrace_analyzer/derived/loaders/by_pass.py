"""A table that has rows for each batch, stored so that any pass or range of batches can be read alone."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.pieces import Piece, in_groups, read_pieces
from ranktrace_analyzer.parallel.scratch import Scratch
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.tables import Tables

_OWNER = pl.col("rank").cast(pl.Int64) * 2**32 + pl.col("pass_id")


class Span(NamedTuple):
    """Rows of one pass on one rank, sorted by batch."""

    piece: Piece
    first_batch: int
    last_batch: int


Spans = dict[tuple[int, int], list[Span]]  # by rank and pass id


def _starts(owners: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, owners[1:] != owners[:-1]))


def spans_of(frame: pl.DataFrame, scratch: Scratch) -> Spans:
    found: Spans = {}
    frame = frame.with_columns(owner=_OWNER)
    change = pl.col("owner").diff()
    if frame.select(((change < 0) | ((change == 0) & (pl.col("batch").diff() < 0))).any()).item():
        frame = frame.sort("owner", "batch", maintain_order=True)
    for part in frame.iter_slices(sizes.PIECE_ROWS):
        owners, batches = part["owner"].to_numpy(), part["batch"].to_numpy()
        block = scratch.keep(part.drop("owner"))
        for start, end in itertools.pairwise([*_starts(owners).tolist(), len(part)]):
            span = Span(Piece(block, start, end - start), int(batches[start]), int(batches[end - 1]))
            found.setdefault(divmod(int(owners[start]), 2**32), []).append(span)
    return found


def _merged(parts: Iterable[Spans]) -> Spans:
    found: Spans = {}
    for part in parts:
        for key, spans in part.items():
            found.setdefault(key, []).extend(spans)
    return found


def store_by_pass(run: Run, table: str, *columns: str) -> Spans:
    scratch = run.workers.scratch

    def store(share: Tables) -> Spans:
        found = _merged(spans_of(frame, scratch) for frame in share.blocks(table, *columns))
        for key, spans in found.items():
            # A batch that waited for its device is written after later ones.
            if any(one.last_batch > other.first_batch for one, other in itertools.pairwise(spans)):
                found[key] = spans_of(read_pieces([span.piece for span in spans], ()), scratch)[key]
        return found

    return _merged(run.summarise(store, table))


def _near(spans: Mapping[tuple[int, int], Sequence[Span]], owners: np.ndarray, rows: pl.DataFrame) -> list[Piece]:
    """In order, the pieces that may hold the batches of these rows."""
    order = np.lexsort((batches := rows["batch"].to_numpy(), owners))
    owners, batches, found = owners[order], batches[order], []
    for start, end in itertools.pairwise([*_starts(owners).tolist(), len(owners)]):
        own = batches[start:end]
        for piece, first, last in spans.get(divmod(int(owners[start]), 2**32), ()):
            if own.searchsorted(first) < own.searchsorted(last, "right"):
                found.append(piece)
    return found


def _keys(frames: Sequence[pl.DataFrame], owners: np.ndarray, within: Sequence[str]) -> list[np.ndarray]:
    """One number for each row's place, in the order of the places. A search in these is faster than a join."""
    keys = [owners.searchsorted(frame.select(_OWNER).to_series().to_numpy()) for frame in frames]
    for name in within:
        columns = [frame[name].to_numpy() for frame in frames]
        room = max(int(column.max()) for column in columns) + 2
        keys = [key * room + column + 1 for key, column in zip(keys, columns)]
    return keys


def looked_up(spans: Spans, rows: pl.DataFrame, within: Sequence[str], nothing: pl.DataFrame) -> pl.DataFrame:
    """For each of `rows`, the columns of `nothing` from the stored row in its pass and place; null if there is none.

    `within` names a place in a pass: `batch`, and perhaps `slot`.
    """
    owners = rows.select(_OWNER).to_series().to_numpy()
    pieces = _near(spans, owners, rows) if len(rows) else []
    if not pieces:
        return nothing.clear(len(rows))
    distinct, names = np.unique(owners[_starts(owners)]), nothing.columns
    places, found, count = np.full(len(rows), -1), [], 0
    for group in in_groups(pieces):
        known = read_pieces(group, list(dict.fromkeys(["rank", "pass_id", *within, *names])))
        wanted, keys = _keys((rows, known), distinct, within)
        at = keys.searchsorted(wanted).clip(0, len(keys) - 1)
        hits = np.flatnonzero((keys[at] == wanted) & (places < 0))
        places[hits] = np.arange(count, count + len(hits))
        found.append(known.select(names)[at[hits]])
        count += len(hits)
    return pl.concat([*found, nothing.clear(1)])[np.where(places < 0, count, places)]

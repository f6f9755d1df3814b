"""Which sample each row of tokens was."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, deliveries
from ranktrace_analyzer.reading.run import Run, derived

_PIECE = 500_000
_FEW = 4096  # rows; for so few, it pays to pick out their batches first


class Census(NamedTuple):
    samples: int  # distinct ones; 0 in a stream
    repeated: pl.Series  # the identities that were delivered more than once


@derived
def census(run: Run, loader: Loader) -> Census:
    known = (deliveries(run, epoch, "part", "sample").select(ROOT_INDEX) for epoch in loader.epochs)
    identities = np.concatenate([frame.to_series().to_numpy() for frame in known])
    identities.sort()
    if not len(identities) or identities[0] < 0:
        return Census(0, pl.Series(dtype=pl.Int64))
    again = identities[1:][identities[1:] == identities[:-1]]
    return Census(len(identities) - len(again), pl.Series(again[np.diff(again, prepend=-1) != 0]))


def _key(batches: int, slots: int) -> pl.Expr:
    """One number for each rank, batch and slot, in their order. A search in these takes less memory than a join."""
    return (pl.col("rank").cast(pl.Int64) * batches + pl.col("batch")) * slots + pl.col("slot") + 1


def _looked_up(rows: pl.DataFrame, known: pl.DataFrame, columns: tuple[str, ...]) -> Iterator[pl.DataFrame]:
    """For each piece of `rows`, these columns of the deliveries in the same places."""
    if len(rows) <= _FEW:
        known = known.filter(pl.col("batch").is_in(rows["batch"].unique().implode()))
    if not len(known) or not len(rows):
        yield known.select(columns).clear(len(rows))
        return
    key = _key(*(max(frame.select(pl.max(name)).item() for frame in (rows, known)) + 2 for name in ("batch", "slot")))
    for piece in rows.iter_slices(_PIECE):
        # Deliveries are sorted by rank.
        lowest, highest = piece.select(lowest=pl.min("rank"), highest=pl.max("rank")).row(0)
        first, last = (
            known["rank"].search_sorted(int(lowest), "left"),
            known["rank"].search_sorted(int(highest), "right"),
        )
        near = known[first:last] if last > first else known[:1]
        wanted, keys = (frame.select(key).to_series().to_numpy() for frame in (piece, near))
        found = keys.searchsorted(wanted).clip(0, len(keys) - 1)
        places = pl.Series(found).scatter(np.flatnonzero(keys[found] != wanted), None)
        yield near.select(pl.col(columns).gather(places))


def with_samples(run: Run, loader: Loader, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Rows of a scan, epoch by epoch, with `epoch` and these columns of the samples table; null where unknown."""
    by_epoch = {(loader.epochs[0].number,): rows}
    if len(loader.epochs) > 1 and len(rows):
        place = pl.col("rank").cast(pl.Int64) * 2**32 + pl.col("pass_id")
        numbers = {
            rank * 2**32 + each.id: epoch.number for epoch in loader.epochs for rank, each in epoch.passes.items()
        }
        numbered = rows.with_columns(epoch=place.replace_strict(numbers, return_dtype=pl.Int32))
        by_epoch = dict(sorted(numbered.partition_by("epoch", as_dict=True).items()))
    parts = []
    for (number,), own in by_epoch.items():
        known = deliveries(run, loader.epochs[number - 1], "batch", "slot", *columns)
        values = pl.concat(_looked_up(own, known, columns), rechunk=False)
        parts.append(own.with_columns(epoch=pl.lit(number, pl.Int32)).hstack(values))
    return pl.concat(parts, rechunk=False)

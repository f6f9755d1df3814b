"""Which sample each row of tokens was."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.deliveries import deliveries
from ranktrace_analyzer.derived.epochs import Loader
from ranktrace_analyzer.run import Run, derived

_PLACE = ("rank", "batch", "slot")


IDENTITY = pl.col("part").cast(pl.Int64) * 2**44 + pl.col("sample")
_FEW = 4096  # rows; for so few, it pays to pick out their batches first


class Census(NamedTuple):
    samples: int  # distinct ones; 0 in a stream
    repeated: pl.Series  # the identities that were delivered more than once


@derived
def census(run: Run, loader: Loader) -> Census:
    known = (deliveries(run, epoch, "part", "sample").select(IDENTITY) for epoch in loader.epochs)
    identities = np.concatenate([frame.to_series().to_numpy() for frame in known])
    identities.sort()
    if not len(identities) or identities[0] < 0:
        return Census(0, pl.Series(dtype=pl.Int64))
    again = identities[1:][identities[1:] == identities[:-1]]
    return Census(len(identities) - len(again), pl.Series(again[np.diff(again, prepend=-1) != 0]))


def _keys(*frames: pl.DataFrame) -> list[np.ndarray]:
    """One number for each rank, batch and slot, in their order. A search in these needs far less memory than a join."""
    batches, slots = (max(int(frame[name].max()) for frame in frames) + 2 for name in _PLACE[1:])  # type: ignore[arg-type]
    key = (pl.col("rank").cast(pl.Int64) * batches + pl.col("batch")) * slots + pl.col("slot") + 1
    return [frame.select(key).to_series().to_numpy() for frame in frames]


def with_samples(run: Run, loader: Loader, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Rows of a scan, epoch by epoch, with `epoch` and these columns of the samples table; null where unknown."""
    parts = []
    epoch_of = {(rank, each.id): epoch for epoch in loader.epochs for rank, each in epoch.passes.items()}
    by_epoch = {(loader.epochs[0].number,): rows}
    if len(loader.epochs) > 1 and len(rows):
        place = pl.col("rank").cast(pl.Int64) * 2**32 + pl.col("pass_id")
        numbers = {rank * 2**32 + pass_id: epoch.number for (rank, pass_id), epoch in epoch_of.items()}
        numbered = rows.with_columns(epoch=place.replace_strict(numbers, return_dtype=pl.Int32))
        by_epoch = dict(sorted(numbered.partition_by("epoch", as_dict=True).items()))
    for (number,), own in by_epoch.items():
        known = deliveries(run, loader.epochs[number - 1], "batch", "slot", *columns)
        if len(own) <= _FEW:
            known = known.filter(pl.col("batch").is_in(own["batch"].unique().implode()))
        places = pl.Series([None], dtype=pl.Int64).new_from_index(0, len(own))
        if len(known) and len(own):
            wanted, keys = _keys(own, known)
            found = keys.searchsorted(wanted).clip(0, len(keys) - 1)
            places = pl.Series(found).scatter(np.flatnonzero(keys[found] != wanted), None)
        values = (
            known.select(columns).select(pl.all().gather(places))
            if len(known)
            else known.select(columns).clear(len(own))
        )
        parts.append(own.with_columns(pl.lit(number, pl.Int32).alias("epoch"), *values))
    return pl.concat(parts)

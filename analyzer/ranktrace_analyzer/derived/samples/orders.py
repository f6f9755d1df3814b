"""Compares the order of two epochs, which may be of different runs."""

import math

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.samples.deliveries import deliveries, has_indices
from ranktrace_analyzer.reading.run import Run

_COMPARED_SAMPLES = 1000  # on each rank
_NEGLIGIBLE = math.log(1e-6)


def identity_column(run: Run, epoch: Epoch, other_run: Run) -> str | None:
    """The column that tells an epoch's samples apart in both runs."""
    if has_indices(run, epoch):
        return "sample"
    return "content" if run.shares_digests(other_run) else None


def same_order(run: Run, epoch: Epoch, other_run: Run, other: Epoch) -> bool | None:
    """Whether each rank began both epochs alike. None if that may be chance, or cannot be told."""
    column = identity_column(run, epoch, other_run)
    if column is None:
        return None
    starts = [
        deliveries(own_run, own, column)
        .group_by("rank")
        .head(_COMPARED_SAMPLES)
        .with_columns(at=pl.int_range(pl.len()).over("rank"))
        for own_run, own in ((run, epoch), (other_run, other))
    ]
    both = starts[0].join(starts[1], ["rank", "at"]).filter(pl.col(column) != (-1 if column == "sample" else 0))
    if not both[column].equals(both[f"{column}_right"]):
        return False
    drawn = both[column].n_unique()
    pool = max(drawn, epoch.length or 0)
    return True if math.lgamma(pool - drawn + 1) - math.lgamma(pool + 1) < _NEGLIGIBLE else None

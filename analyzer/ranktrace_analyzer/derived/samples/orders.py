"""Compares the order of two epochs, which may be of different runs."""

import math

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.samples.identity import across_epochs, keyed
from ranktrace_analyzer.reading.run import Run

_COMPARED_SAMPLES = 1000  # on each rank
_NEGLIGIBLE = math.log(1e-6)


def same_order(run: Run, epoch: Epoch, other_run: Run, other: Epoch) -> bool | None:
    """Whether each rank began both epochs alike. None if that may be chance, or cannot be told."""
    identity = across_epochs(run, epoch, other_run)
    if identity is None:
        return None
    at = pl.int_range(pl.len()).over("rank")
    starts = [
        keyed(own_run, own, identity).group_by("rank").head(_COMPARED_SAMPLES).with_columns(at=at)
        for own_run, own in ((run, epoch), (other_run, other))
    ]
    both = starts[0].join(starts[1], ["rank", "at"]).filter(pl.col("key") != 0)
    if not both["key"].equals(both["key_right"]):
        return False
    drawn = both["key"].n_unique()
    pool = max(drawn, epoch.length or 0)
    return True if math.lgamma(pool - drawn + 1) - math.lgamma(pool + 1) < _NEGLIGIBLE else None

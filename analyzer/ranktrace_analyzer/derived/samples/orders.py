"""Compares the order of two epochs, which may be of different runs."""

import math

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.samples.deliveries import delivered
from ranktrace_analyzer.derived.samples.identity import Identity, across_epochs
from ranktrace_analyzer.parallel.pieces import read_pieces
from ranktrace_analyzer.reading.run import Run

_COMPARED_SAMPLES = 1000  # on each rank
_FEWEST_BATCHES = 8  # of several samples each; fewer may be whole buckets, or alike by chance
_NEGLIGIBLE = math.log(1e-6)


def _starts(run: Run, epoch: Epoch, identity: Identity) -> pl.DataFrame:
    heads = (delivered(run, epoch, [rank]).head(_COMPARED_SAMPLES) for rank in epoch.ranks)
    frame = read_pieces([piece for head in heads for piece in head.pieces], ("rank", *identity.columns))
    return frame.select("rank", key=identity.key, at=pl.int_range(pl.len()).over("rank"))


def same_order(run: Run, epoch: Epoch, other_run: Run, other: Epoch) -> bool | None:
    """Whether each rank began both epochs alike. None if that may be chance, or cannot be told."""
    identity = across_epochs(run, epoch, other_run)
    if identity is None:
        return None
    starts = _starts(run, epoch, identity), _starts(other_run, other, identity)
    both = starts[0].join(starts[1], ["rank", "at"]).filter(pl.col("key") != 0)
    if not both["key"].equals(both["key_right"]):
        return False
    drawn = both["key"].n_unique()
    pool = max(drawn, epoch.length or 0)
    return True if math.lgamma(pool - drawn + 1) - math.lgamma(pool + 1) < _NEGLIGIBLE else None


def same_batches(run: Run, epoch: Epoch, other: Epoch) -> bool:
    """Whether the samples of each of the first batches of `other` shared a batch in `epoch` too. Both have indices."""
    sample = ("part", "sample")
    head = delivered(run, other, other.ranks[:1]).head(_COMPARED_SAMPLES).read("batch", *sample)
    head = head.filter(pl.col("batch") < pl.col("batch").max())  # the last may have been cut
    sizes = head.group_by("batch").len()["len"]
    if (sizes > 1).sum() < _FEWEST_BATCHES:
        return False
    earlier = delivered(run, epoch).collect(lambda own: own.join(head, sample, "semi"), "rank", "batch", *sample)
    met = head.join(earlier, sample)
    return len(met) == len(head) and met.n_unique(["batch", "rank", "batch_right"]) == len(sizes)

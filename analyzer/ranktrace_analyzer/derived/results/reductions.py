"""The numbers that ranks all-reduced for an evaluation, and what each is: a count, a sum, or a rank's own mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.ranks.collectives import entries
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.reading.run import Run, derived

ROUNDING = 2e-3  # between a job's own sum of losses and the recorder's
_FRACTION_ROUNDING = 1e-6  # of a float32
_LARGEST_DENOMINATOR = 10_000  # with more rows, any number is nearly a fraction of them


@dataclass(frozen=True)
class Reduction:
    """The calls that one line makes of one number or vector."""

    site: str
    is_average: bool
    sent: np.ndarray  # by call, rank and element
    batch: np.ndarray  # by call and rank: the last that had been evaluated


@dataclass(frozen=True)
class Reading:
    kind: Literal["sum", "mean", "unknown"]
    counts: np.ndarray | None = None  # by call and rank: what a mean was taken over
    noun: str = ""


@derived
def numbers_of(run: Run, epoch: Epoch) -> pl.DataFrame:
    own = pl.DataFrame({"rank": epoch.ranks, "pass_id": [each.id for each in epoch.passes.values()]}).cast(pl.Int32)
    return run.table("numbers").join(own, ["rank", "pass_id"], maintain_order="left")


@derived
def reductions(run: Run, epoch: Epoch) -> list[Reduction]:
    """Those that every rank of the evaluation made equally often."""
    sent = numbers_of(run, epoch).filter(pl.col("kind").is_in(["sum", "avg"]))
    if not len(sent):
        return []
    calls = sent.join(entries(run).select("rank", "collective", "site"), ["rank", "collective"])
    calls = calls.with_columns(size=pl.col("values").list.len()).filter(pl.col("size") > 0).sort("rank", "collective")
    # A helper's one line may reduce a loss and then an accuracy.
    calls = calls.with_columns(turn=pl.int_range(pl.len()).over("rank", "site", "size", "batch"))
    found = []
    for (site, kind, size, _), own in calls.group_by("site", "kind", "size", "turn", maintain_order=True):
        counts = own["rank"].unique_counts()
        if len(counts) == len(epoch.ranks) and counts.n_unique() == 1:
            values = own["values"].explode().to_numpy().reshape(len(counts), -1, size).swapaxes(0, 1)
            found.append(Reduction(site, kind == "avg", values, own["batch"].to_numpy().reshape(len(counts), -1).T))
    return found


def _by_batch(rows: Evaluated, rank: np.ndarray, batch: np.ndarray, weights: np.ndarray | int) -> np.ndarray:
    """Totals by rank, in the evaluation's order of them, and batch."""
    totals = np.zeros((len(rows.epoch.ranks), max(each.batches for each in rows.epoch.passes.values())))
    known = batch < totals.shape[1]
    np.add.at(
        totals,
        (np.searchsorted(rows.epoch.ranks, rank[known]), batch[known]),
        np.broadcast_to(weights, batch.shape)[known],
    )
    return totals


@derived
def _rows_by_batch(run: Run, rows: Evaluated) -> np.ndarray:
    return _by_batch(rows, rows.rank, rows.batch, 1)


@derived
def _losses_by_batch(run: Run, rows: Evaluated) -> tuple[np.ndarray, np.ndarray]:
    """Their sums, and how many targets they had."""
    # A loss after the last reduction is no part of it, and may be of other data.
    is_early = (pl.col("kind") != "loss").cum_sum(reverse=True).over("rank") > 0
    losses = numbers_of(run, rows.epoch).filter(is_early).filter(pl.col("values").list.len() == 2, kind="loss")
    rank, batch = losses["rank"].to_numpy(), losses["batch"].to_numpy()
    sums, counts = (_by_batch(rows, rank, batch, losses["values"].list.get(at).to_numpy()) for at in (0, 1))
    return sums, counts


def _windows(totals: np.ndarray, batch: np.ndarray) -> list[np.ndarray]:
    """By call and rank: the total of all batches so far, and that of the last alone."""
    at = np.arange(len(totals)), batch.clip(0, totals.shape[1] - 1)
    return [totals.cumsum(1)[at], totals[at]]


def _is_fraction(values: np.ndarray, rows: np.ndarray) -> bool:
    """Of each rank's own rows, as an accuracy is, also in percent."""
    for parts in (values * rows, values * rows / 100):
        is_whole = np.abs(parts - parts.round()) <= _FRACTION_ROUNDING * rows
        if (is_whole & (parts >= 0) & (parts <= rows) & (rows <= _LARGEST_DENOMINATOR)).all():
            return True
    return False


def reading_of(run: Run, rows: Evaluated, values: np.ndarray, batch: np.ndarray) -> Reading:
    """Of one element of a reduction, by call and rank."""
    if (values == values.round()).all():
        return Reading("sum")
    sizes, (sums, targets) = _rows_by_batch(run, rows), _losses_by_batch(run, rows)
    means = sums / np.maximum(targets, 1)
    parts = (sums, targets, means, means * sizes, sizes, np.sign(targets))
    for total, count, of_means, by_rows, size, batches in zip(*(_windows(each, batch) for each in parts)):
        if count.all() and size.all():
            # One that is both, as the loss of a single batch is, is a mean.
            if any(
                np.allclose(values, mean, ROUNDING, 0) for mean in (total / count, by_rows / size, of_means / batches)
            ):
                return Reading("mean", count, "sample" if np.array_equal(count, size) else "target")
            if any(np.allclose(values, own, ROUNDING, 0) for own in (total, by_rows, of_means)):
                return Reading("sum")
        if size.all() and _is_fraction(values, size):
            return Reading("mean", size, "sample")
    return Reading("unknown")


def counted_rows(run: Run, rows: Evaluated) -> Reduction | None:
    """A reduction in which each rank sent how many rows it had evaluated, unless one counts the distinct samples."""
    shares, found = _rows_by_batch(run, rows).sum(1), None
    for each in reductions(run, rows.epoch):
        # The cells of a confusion matrix add up to the count.
        sent = np.concatenate([each.sent, each.sent.sum(2, keepdims=True)], 2)
        for totals in (sent[-1], sent.sum(0)):
            if (totals[:, :-1].sum(0) == rows.distinct).any() and (totals[:, :-1] <= shares[:, None]).all():
                return None
            found = each if (totals == shares[:, None]).all(0).any() else found
    return found

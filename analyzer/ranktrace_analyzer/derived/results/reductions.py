"""The numbers that ranks all-reduced for an evaluation, and what each is: a count, a sum, or a rank's own mean."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader
from ranktrace_analyzer.derived.loaders.steps import of_loader
from ranktrace_analyzer.derived.ranks.collectives import entries_outside_training
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.reading.run import Run, derived

ROUNDING = 2e-3  # between a job's own sum of losses and the recorder's
_FRACTION_ROUNDING = 1e-6  # of a float32
_LARGEST_DENOMINATOR = 10_000  # with more rows, any number is nearly a fraction of them
_BY_CHANCE = 1e-3  # that counts are also percentages of every rank's rows

_CALL = ("rank", "collective")
_IS_REDUCED = pl.col("kind").is_in(["sum", "avg"])
_IS_INTEGER = pl.col("dtype").str.contains("int|bool").fill_null(False)


@dataclass(frozen=True)
class Reduction:
    """The calls that one line makes of one number or vector."""

    site: str
    is_integer: bool  # its type holds no fraction
    sent: np.ndarray  # by call, rank and element
    batch: np.ndarray  # by call and rank: the last that had been evaluated


@dataclass(frozen=True)
class Unread:
    """Calls of one line that could not be compared across ranks."""

    site: str
    is_integer: bool
    why: Literal["not kept", "unequally often"]


@dataclass(frozen=True)
class Reading:
    kind: Literal["sum", "mean", "unknown"]
    counts: np.ndarray | None = None  # by call and rank: what a mean was taken over
    noun: str = ""


def _by_epoch(table: pl.DataFrame, loader: Loader) -> dict[int, pl.DataFrame]:
    """By the epoch's number. One with no rows gives an empty frame."""
    own = of_loader(table, loader)
    parts = {number: part for (number,), part in own.partition_by("epoch", as_dict=True).items()}
    return defaultdict(own.clear, parts)


@derived
def _numbers(run: Run, loader: Loader) -> dict[int, pl.DataFrame]:
    calls = entries_outside_training(run).select(*_CALL, "site", is_integer=_IS_INTEGER)
    return _by_epoch(run.table("numbers").join(calls, _CALL, "left", maintain_order="left"), loader)


def numbers_of(run: Run, epoch: Epoch) -> pl.DataFrame:
    """Its rows of the table, with the `site` of a collective and whether its type `is_integer`."""
    return _numbers(run, epoch.loader)[epoch.number]


@derived
def _not_kept(run: Run, loader: Loader) -> dict[int, pl.DataFrame]:
    """The recorder keeps what a reduction is sent only if it is a small sum or average."""
    calls = entries_outside_training(run).filter(pl.col("op").str.ends_with("reduce"))
    unkept = calls.join(run.table("numbers").filter(_IS_REDUCED), _CALL, "anti", maintain_order="left")
    return _by_epoch(unkept.select("rank", "pass_id", "site", is_integer=_IS_INTEGER), loader)


@derived
def reductions(run: Run, epoch: Epoch) -> list[Reduction | Unread]:
    """All that ranks made during an evaluation, or after it and before their next batch."""
    unkept = _not_kept(run, epoch.loader)[epoch.number].select("site", "is_integer").unique(maintain_order=True)
    found: list[Reduction | Unread] = [Unread(site, is_integer, "not kept") for site, is_integer in unkept.rows()]
    calls = numbers_of(run, epoch).with_columns(size=pl.col("values").list.len())
    calls = calls.filter(_IS_REDUCED, pl.col("size") > 0).drop_nulls("site").sort(_CALL)
    # A helper's one line may reduce a loss and then an accuracy.
    calls = calls.with_columns(turn=pl.int_range(pl.len()).over("rank", "site", "size", "batch"))
    for (site, _, size, _), own in calls.group_by("site", "kind", "size", "turn", maintain_order=True):
        counts, is_integer = own["rank"].unique_counts(), own["is_integer"].all()
        if len(counts) == len(epoch.ranks) and counts.n_unique() == 1:
            values = own["values"].explode().to_numpy().reshape(len(counts), -1, size).swapaxes(0, 1)
            found.append(Reduction(site, is_integer, values, own["batch"].to_numpy().reshape(len(counts), -1).T))
        else:
            found.append(Unread(site, is_integer, "unequally often"))
    return found


def _compared(run: Run, epoch: Epoch) -> list[Reduction]:
    return [each for each in reductions(run, epoch) if isinstance(each, Reduction)]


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


def _stretches(totals: np.ndarray, batch: np.ndarray) -> list[np.ndarray]:
    """By call and rank: the total of all batches so far, and that of the last alone."""
    at = np.arange(len(totals)), batch.clip(0, totals.shape[1] - 1)
    return [totals.cumsum(1)[at], totals[at]]


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _is_fraction(values: np.ndarray, rows: np.ndarray) -> bool:
    """Of each rank's own rows, as an accuracy is, also in percent."""
    for parts in (values * rows, values * rows / 100):
        is_whole = np.abs(parts - parts.round()) <= _FRACTION_ROUNDING * rows
        if (is_whole & (parts >= 0) & (parts <= rows) & (rows <= _LARGEST_DENOMINATOR)).all():
            return True
    return False


def _whole_fraction(values: np.ndarray, rows: np.ndarray) -> Reading:
    """Whole numbers that fit as fractions of the ranks' rows, as accuracies of 1 and 0 or of 50% and 75% do."""
    if (values == values[:, :1]).all() or (rows == rows[:, :1]).all():
        return Reading("sum")  # or a mean that is the same however the ranks are weighed
    chance = np.prod(np.gcd(rows.astype(np.int64), 100)[values > 0] / 100)
    is_percent = (values > rows).any() and chance < _BY_CHANCE
    return Reading("mean", rows, "sample") if is_percent else Reading("unknown")


def _reading_of(values: np.ndarray, stretches: list[tuple[np.ndarray, ...]], has_count: bool) -> Reading:
    """Of one element of a reduction, by call and rank."""
    is_whole = _is_whole(values)
    if is_whole and (has_count or any(np.array_equal(values, count) for _, count, *_ in stretches if count.all())):
        return Reading("sum")
    for total, count, of_means, by_rows, size, batches in stretches:
        if count.all() and size.all():
            # One that is both, as the loss of a single batch is, is a mean.
            if any(
                np.allclose(values, mean, ROUNDING, 0) for mean in (total / count, by_rows / size, of_means / batches)
            ):
                return Reading("mean", count, "sample" if np.array_equal(count, size) else "target")
            if any(np.allclose(values, own, ROUNDING, 0) for own in (total, by_rows, of_means)):
                return Reading("sum")
        if size.all() and _is_fraction(values, size):
            return _whole_fraction(values, size) if is_whole else Reading("mean", size, "sample")
    return Reading("sum" if is_whole else "unknown")


def _counts_rows(sent: np.ndarray, sizes: list[np.ndarray]) -> bool:
    """Whether an element is each rank's number of rows, or all add up to that, as a confusion matrix's cells do."""
    with_total = np.concatenate([sent, sent.sum(2, keepdims=True)], 2)
    return any((with_total == size[:, :, None]).all((0, 1)).any() for size in sizes)


@derived
def _reduces_its_count(run: Run, rows: Evaluated) -> bool:
    """A job that merges its counts of rows divides afterwards, so its other whole numbers are counts too."""
    sizes = _rows_by_batch(run, rows)
    return any(_counts_rows(each.sent, _stretches(sizes, each.batch)) for each in _compared(run, rows.epoch))


def readings_of(run: Run, rows: Evaluated, reduction: Reduction) -> list[Reading]:
    """One for each element."""
    has_count = _reduces_its_count(run, rows)
    if reduction.is_integer or (has_count and _is_whole(reduction.sent)):
        return [Reading("sum")] * reduction.sent.shape[2]
    sizes, (sums, targets) = _rows_by_batch(run, rows), _losses_by_batch(run, rows)
    means = sums / np.maximum(targets, 1)
    parts = (sums, targets, means, means * sizes, sizes, np.sign(targets))
    stretches = list(zip(*(_stretches(each, reduction.batch) for each in parts)))
    return [_reading_of(values, stretches, has_count) for values in np.moveaxis(reduction.sent, 2, 0)]


def counted_rows(run: Run, rows: Evaluated) -> Reduction | None:
    """A reduction in which each rank sent how many rows it had evaluated, unless one counts the distinct samples."""
    shares, found = _rows_by_batch(run, rows).sum(1), None
    for each in _compared(run, rows.epoch):
        # The cells of a confusion matrix add up to the count.
        sent = np.concatenate([each.sent, each.sent.sum(2, keepdims=True)], 2)
        for totals in (sent[-1], sent.sum(0)):
            if (totals[:, :-1].sum(0) == rows.distinct).any() and (totals[:, :-1] <= shares[:, None]).all():
                return None
            found = each if (totals == shares[:, None]).all(0).any() else found
    return found

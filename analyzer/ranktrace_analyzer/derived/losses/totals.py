"""What the rules need of a loader's losses: a few counts, and the rows that stand out."""

from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import count_steps, ranges_of
from ranktrace_analyzer.derived.losses.batches import IS_LOSS, map_numbers
from ranktrace_analyzer.derived.losses.spikes import with_neighbours
from ranktrace_analyzer.reading.run import Run, derived


class LossTotals(NamedTuple):
    losses: int
    judged: int  # those with enough neighbours to show a spike
    spikes: pl.DataFrame  # rows of `with_neighbours`
    not_finite: pl.DataFrame  # rows of `numbers_of`; a `GradScaler` lets norms overflow on purpose
    ranges: list[pl.DataFrame]  # of the steps that have a loss

    @property
    def steps(self) -> int:
        return count_steps(self.ranges)


def _totals(numbers: pl.DataFrame) -> LossTotals:
    steps, judged = numbers.select(pl.col("step").filter(IS_LOSS)).to_series(), with_neighbours(numbers)
    not_finite = numbers.filter(~pl.col("value").is_finite(), pl.col("kind") != "scaled-norm")
    return LossTotals(len(steps), judged["is_spike"].count(), judged.filter("is_spike"), not_finite, [ranges_of(steps)])


@derived
def loss_totals(run: Run, loader: Loader) -> LossTotals:
    losses, judged, spikes, not_finite, ranges = zip(*map_numbers(run, loader, _totals))
    return LossTotals(sum(losses), sum(judged), pl.concat(spikes), pl.concat(not_finite), sum(ranges, []))

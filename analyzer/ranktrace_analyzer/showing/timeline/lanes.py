"""Reads what the timeline draws of one start, a share of its ranks at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.loaders.steps import WAS_TRAINED
from ranktrace_analyzer.derived.loaders.waits import WAITED, has_waits
from ranktrace_analyzer.derived.losses.batches import IS_LOSS, map_numbers
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.showing.amounts import map_amounts
from ranktrace_analyzer.showing.timeline.grid import Grid


class BatchCells(NamedTuple):
    amounts: pl.DataFrame
    waits: pl.DataFrame
    epochs: pl.DataFrame  # each `epoch`, with its `first` and `last` step


class LossCells(NamedTuple):
    losses: pl.DataFrame
    norms: pl.DataFrame


def _ends(rows: pl.DataFrame) -> pl.DataFrame:
    steps = pl.col("step").filter(pl.col("step") != NO_STEP)
    return rows.select(steps.min().append(steps.max()).drop_nulls())


def _ends_with_gradients(calls: pl.DataFrame) -> pl.DataFrame:
    return _ends(calls.filter("grad"))


def extent_of(run: Run) -> tuple[int, int] | None:
    """The first and last step of its training. A loop that prefetches uses its last batch after it was delivered."""
    passes = (each for loader in training_loaders(run) for epoch in loader.epochs for each in epoch.passes.values())
    steps = [step for each in passes if each.last_step for step in (each.first_step, each.last_step)]
    if not steps:
        return None
    steps += run.collect(_ends, "updates", "step")["step"].to_list()
    steps += run.collect(_ends_with_gradients, "calls", "step", "grad")["step"].to_list()
    return min(steps), max(steps)


def _by_step(batches: pl.DataFrame, value: pl.Expr) -> pl.DataFrame:
    known = batches.select("rank", "step", value=value).drop_nulls()
    return known.group_by("rank", "step").sum().sort("rank", "step")


def batch_cells(run: Run, loader: Loader, grid: Grid) -> Iterator[BatchCells]:
    is_waited_for = has_waits(loader)

    def reduce(batches: pl.DataFrame) -> BatchCells:
        batches = batches.filter(pl.col("step").is_between(grid.first, grid.last))
        trained = batches.filter(WAS_TRAINED)
        return BatchCells(
            grid.cells(_by_step(trained, pl.col("amount"))),
            grid.cells(_by_step(batches if is_waited_for else batches.clear(), WAITED)),
            trained.group_by("epoch").agg(first=pl.col("step").min(), last=pl.col("step").max()),
        )

    yield from map_amounts(run, loader, reduce, "asked", "time")


def loss_cells(run: Run, loader: Loader, grid: Grid) -> Iterator[LossCells]:
    """Of several losses on one batch, the first."""

    def reduce(numbers: pl.DataFrame) -> LossCells:
        losses = numbers.filter(IS_LOSS, turn=0).with_columns(value="level")
        return LossCells(grid.cells(losses), grid.cells(numbers.filter(~IS_LOSS)))

    yield from map_numbers(run, loader, reduce)

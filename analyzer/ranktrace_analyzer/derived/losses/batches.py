"""The loss of each micro-batch."""

from collections.abc import Callable

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import BATCH, PASS, members_of
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Inapplicable, Skipped
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables

IS_LOSS = pl.col("kind").str.ends_with("loss")


@derived
def _numbers(run: Tables) -> pl.DataFrame:
    """Each row of `losses` without its lists. `entry` is its number within its rank."""
    parts = []
    for block in run.blocks("losses", "kind", "step", "pass_id", "batch", "turn", "value", "sums", "counts"):
        parts.append(_without_lists(block))
    table = pl.concat(parts) if parts else _without_lists(run.read("losses"))
    return table.with_columns(entry=pl.int_range(pl.len()).over("rank"))


def _without_lists(table: pl.DataFrame) -> pl.DataFrame:
    total, has_pieces = pl.col("sums").list.sum().cast(pl.Float64), pl.col("sums").list.len() > 0
    scored = pl.when(has_pieces).then(pl.col("counts").cast(pl.List(pl.Int64)).list.sum())
    return table.select(
        *BATCH, "kind", "step", "turn", "value", scored=scored, level=pl.when(scored > 0).then(total / scored)
    )


@derived
def numbers_of(run: Run, loader: Loader) -> pl.DataFrame:
    """Its losses and gradient norms, by rank and step.

    `level` is the mean loss of a position, which neither accumulation nor a library's scaling changes. Where the loss
    was fused, `scored` is null and `level` is the `value`. `turn` counts the backward passes of one batch.
    """
    return _numbers_in(run, members_of(loader))


def _numbers_in(run: Tables, members: pl.DataFrame) -> pl.DataFrame:
    own = _numbers(run).join(members, PASS, maintain_order="left").drop_nulls("value")
    own = own.sort("rank", "step", "pass_id", "batch", "turn", maintain_order=True)
    return own.with_columns(level=pl.coalesce("level", "value"))


def map_numbers[Result](run: Run, loader: Loader, function: Callable[[pl.DataFrame], Result]) -> list[Result]:
    """`function` of `numbers_of`, for a few ranks at a time."""
    members = members_of(loader)
    return run.summarise(lambda share: function(_numbers_in(share, members)), "losses")


def losses_of(run: Run, loader: Loader) -> pl.DataFrame:
    return numbers_of(run, loader).filter(IS_LOSS)


def backward_passes(loader: Loader) -> int:
    return sum(each.backwards for epoch in loader.epochs for each in epoch.passes.values())


def without_losses(run: Run, loader: Loader) -> Skipped:
    """Why a loader has no loss to judge."""
    if not backward_passes(loader):
        if not run.info.losses:
            return Skipped("the trace is of a release that recorded no losses", loader.name, "record it again")
        return Inapplicable(f"no backward pass followed a batch of the {loader.name} loader", loader.name)
    if run.is_redacted and not run.has_losses:
        return Skipped(NEEDS_VALUES, loader.name)
    return Skipped(f"the backward passes of the {loader.name} loader began at no single number", loader.name)

"""How long each rank waited for a loader."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import PASS, of_loader
from ranktrace_analyzer.reading.run import Run, derived

# Null for a pass's first batch, since that includes the start of the workers.
WAITED = pl.when(pl.col("batch") > 0).then((pl.col("time") - pl.col("asked")).clip(0))


def has_waits(loader: Loader) -> bool:
    """A loop that makes its own batches is not seen to ask for them."""
    return loader.first.info.source != "model"


def _by_pass(batches: pl.DataFrame) -> pl.DataFrame:
    groups = batches.with_columns(waited=WAITED).drop_nulls().group_by(PASS, maintain_order=True)
    return groups.agg(pl.col("time").max(), pl.col("asked").min(), pl.col("waited").sum(), batches=pl.len())


@derived
def _waits(run: Run) -> pl.DataFrame:
    return run.collect(_by_pass, "batches", "pass_id", "batch", "asked", "time")


@derived
def waits_of(run: Run, loader: Loader) -> pl.DataFrame:
    """By `rank`, the longest first: the seconds that it `waited` for so many `batches`, within a `span` of seconds."""
    own = of_loader(_waits(run) if has_waits(loader) else _waits(run).clear(), loader)
    span = pl.col("time").max() - pl.col("asked").min()
    totals = own.group_by("rank").agg(waited=pl.col("waited").sum(), span=span, batches=pl.col("batches").sum())
    return totals.sort("waited", "rank", descending=[True, False])

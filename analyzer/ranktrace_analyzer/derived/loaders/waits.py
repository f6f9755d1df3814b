"""How long each rank waited for a loader."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import of_loader
from ranktrace_analyzer.reading.run import Run, derived


@derived
def waits_of(run: Run, loader: Loader) -> pl.DataFrame:
    """By `rank`, the longest first: the seconds that it `waited` for so many `batches`, within a `span` of seconds.

    A pass's first batch is left out, since it includes the start of the workers.
    """
    batches = run.table("batches", "pass_id", "batch", "asked", "time").filter(pl.col("batch") > 0).drop_nulls()
    own = of_loader(batches if loader.first.info.source != "model" else batches.clear(), loader)
    waited, span = (pl.col("time") - pl.col("asked")).clip(0).sum(), pl.col("time").max() - pl.col("asked").min()
    totals = own.group_by("rank").agg(waited=waited, span=span, batches=pl.len())
    return totals.sort("waited", "rank", descending=[True, False])

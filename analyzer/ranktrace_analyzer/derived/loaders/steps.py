"""A loader's batches, each with the optimizer step that used it."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.reading.run import Run, derived

PASS = ("rank", "pass_id")
BATCH = (*PASS, "batch")


@derived
def _with_steps(run: Run) -> pl.DataFrame:
    """A loop that prefetches is given a batch a step before it uses it, so a model call that took the batch decides."""
    calls = run.table("calls", "pass_id", "batch", "step", "matched").filter("matched")
    used = calls.group_by(BATCH).agg(used=pl.col("step").min())
    joined = run.table("batches", "pass_id", "batch", "step", "samples").join(used, BATCH, "left")
    return joined.with_columns(step=pl.coalesce("used", "step"), used=pl.col("used").is_not_null())


def batches_of(run: Run, loader: Loader) -> pl.DataFrame:
    """`rank`, `pass_id`, `batch`, `epoch`, `step`, its number of `samples`, and whether a model `used` it."""
    members = [(rank, each.id, epoch.number) for epoch in loader.epochs for rank, each in epoch.passes.items()]
    epochs = pl.DataFrame(members, dict.fromkeys((*PASS, "epoch"), pl.Int32), orient="row")
    return _with_steps(run).join(epochs, PASS)


def step_of(run: Run, rank: int, pass_id: int, batch: int) -> int | None:
    found = _with_steps(run).filter(rank=rank, pass_id=pass_id, batch=batch)
    return found["step"][0] if len(found) else None

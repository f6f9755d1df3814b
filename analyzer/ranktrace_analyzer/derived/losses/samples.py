"""The loss of each sample, where the graph showed it."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import BATCH
from ranktrace_analyzer.derived.samples.deliveries import delivered
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.tables import Tables

_ROW = (*BATCH, "row")


def with_lists(run: Run, losses: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Some rows of `losses_of`, with these columns of the table."""
    parts = []
    for (rank,), own in losses.group_by("rank", maintain_order=True):
        first = 0
        for chunk in run.processes[rank].chunks("losses", columns):
            numbered = pl.DataFrame(chunk).with_columns(entry=pl.int_range(first, first + len(chunk)))
            parts.append(own.join(numbered, "entry", maintain_order="left"))
            first += len(chunk)
    return pl.concat(parts) if parts else losses.hstack(Tables({}).read("losses", *columns).select(columns))


def samples_in(run: Run, loader: Loader, batches: pl.DataFrame) -> pl.DataFrame:
    """The deliveries of these batches: their `rank`, `pass_id`, `batch`, `slot`, `row`, `part` and `sample`."""
    found: list[pl.DataFrame] = []
    for epoch in loader.epochs:
        chosen = batches.filter(epoch=epoch.number).select(BATCH).unique()
        if len(chosen) or not found:
            own = delivered(run, epoch, chosen["rank"].unique().to_list()).matching(chosen, ["rank", "batch"])
            own = own.select("rank", "batch", "slot", "row", "part", "sample")
            found.append(own.join(chosen, ["rank", "batch"], maintain_order="left"))
    return pl.concat(found)


def sample_losses(run: Run, loader: Loader, losses: pl.DataFrame) -> pl.DataFrame:
    """For some rows of `losses_of`, a row for each sample: with its `slot`, `part`, `sample`, `sum` and `count`.

    A batch is left out unless each of its pieces can be given to one sample.
    """
    losses = losses.filter(pl.col("scored").is_not_null())
    pieces = with_lists(run, losses, "rows", "sums", "counts")
    size = pl.col("rows").list.len()
    pieces = pieces.filter(size > 0, size == pl.col("sums").list.len(), size == pl.col("counts").list.len())
    pieces = pieces.explode("rows", "sums", "counts").rename({"rows": "row"})
    held = samples_in(run, loader, losses).filter(pl.col("row") >= 0)
    totals = {"sum": pl.col("sums").cast(pl.Float64), "count": pl.col("counts").cast(pl.Int64)}
    columns = (*losses.columns, "slot", "row", "part", "sample")
    # Mostly each row is one piece and one sample, and to number them within their rows takes far longer.
    are_single = held.n_unique(_ROW) == len(held) and pieces.n_unique(["rank", "entry", "row"]) == len(pieces)
    if are_single and len(placed := pieces.join(held, _ROW, maintain_order="left")) == len(pieces):
        return placed.select(*columns, **totals)
    pieces = pieces.with_columns(nth=pl.int_range(pl.len()).over("rank", "entry", "row"))
    pieces = pieces.with_columns(pieces=pl.len().over("rank", "entry", "row"))
    held = held.with_columns(nth=pl.int_range(pl.len()).over(_ROW), samples=pl.len().over(_ROW))
    pieces = pieces.join(held.filter(nth=0).select(*_ROW, "samples"), _ROW, "left", maintain_order="left")
    # A row with one sample may be a pack that the dataset made.
    is_whole = pl.col("samples") == 1
    fits = (is_whole | (pl.col("samples") == pl.col("pieces"))).fill_null(False).all().over("rank", "entry")
    placed = pieces.filter(fits).with_columns(nth=pl.when(is_whole).then(0).otherwise("nth"))
    return (
        placed.join(held.drop("samples"), [*_ROW, "nth"], maintain_order="left")
        .group_by(columns, maintain_order=True)
        .agg(**{name: each.sum() for name, each in totals.items()})
    )


def order_is_assumed(run: Run, batches: pl.DataFrame) -> bool:
    """Whether a collator of the job's own changed some of these batches' samples beyond recognition."""
    places = batches.select(BATCH)
    own = run.collect(
        lambda every: every.join(places, BATCH, "semi"), "batches", "pass_id", "batch", "linked", "samples"
    )
    return bool(own.select((~pl.col("linked") & (pl.col("samples") > 1)).any()).item())

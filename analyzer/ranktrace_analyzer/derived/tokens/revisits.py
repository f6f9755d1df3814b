"""Pairs each visit to a sample with the visit before it."""

from collections.abc import Iterable

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import BATCH
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX
from ranktrace_analyzer.derived.samples.repeats import is_among
from ranktrace_analyzer.derived.samples.stored import joined
from ranktrace_analyzer.derived.tokens.row_samples import census, sample_finder
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run, derived

_COMPARED = ("rank", "epoch", "length", "digest", "roles")
_SAMPLE = ("identity", "dataset")


@derived
def visits(run: Run, loader: Loader, rows: Pieces) -> Pieces | None:
    """Rows of a scan with an `identity`, in groups that each hold all of a sample. None if no sample comes twice."""
    finder, repeated = sample_finder(run, loader), census(run, loader).repeated
    if repeated is not None:  # as padding makes, in a batch or two
        if not len(repeated):
            return None
        batches = joined(run, finder.spans).filter(is_among(ROOT_INDEX, repeated), columns=BATCH).unique()
        rows = rows.changed(lambda frame: frame.join(batches, BATCH, "semi", maintain_order="left"))
    # A dataset that is built afresh for an epoch may number its samples afresh.
    roots = {epoch.first.roots: epoch.number for epoch in loader.epochs}
    datasets = {epoch.number: roots[epoch.first.roots] for epoch in loader.epochs}
    dataset = pl.col("epoch").replace_strict(datasets, return_dtype=pl.Int32)

    def named(frame: pl.DataFrame) -> pl.DataFrame:
        known = finder.add_to(frame, "part", "sample").filter(pl.col("sample") >= 0)
        return known.with_columns(identity=ROOT_INDEX, dataset=dataset).drop("part", "sample")

    columns = (name for name in rows.columns if name not in ("targets", "reach"))
    return rows.partitioned(pl.col("identity"), *columns, change=named)


def pair_up(rows: pl.DataFrame, *within: str) -> pl.DataFrame:
    """Each visit that follows another of its sample, with `length_before` and the like."""
    group = [*_SAMPLE, *within]
    ordered = rows.sort(*group, "epoch", maintain_order=True)
    follows = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in group)
    return ordered.with_columns(pl.col(_COMPARED).shift().name.suffix("_before")).filter(follows)


def in_order(pairs: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Those of several groups, as `pair_up` would have given them of one."""
    return pl.concat(pairs).sort("identity", maintain_order=True)

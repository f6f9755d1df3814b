"""Pairs each visit to a sample with the visit before it."""

from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, deliveries
from ranktrace_analyzer.derived.tokens.row_samples import census, with_samples
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.reading.run import Run

_COMPARED = ("rank", "epoch", "length", "digest", "roles")
_MOST_ROWS = 500_000  # that are sorted at once


def visits(run: Run, scan: Scan, rows: pl.DataFrame, kept: pl.Expr | bool = True) -> Iterator[pl.DataFrame]:
    """The kept rows whose samples come more than once, with an `identity`, in pieces that each hold all of a sample."""
    loader, repeated = scan.loader, census(run, scan.loader).repeated
    if not len(repeated):
        return
    is_repeated = (
        ROOT_INDEX.is_in(repeated.implode()) if 2 * len(repeated) < census(run, loader).samples else pl.lit(True)
    )
    if len(loader.epochs) == 1:  # only padding repeats, in a batch or two
        batches = deliveries(run, loader.epochs[0], "batch", "part", "sample").filter(is_repeated)["batch"]
        rows = rows.filter(pl.col("batch").is_in(batches.unique().implode()))
    places = rows.lazy().with_row_index("at").filter(kept).select("at", *KEY[:3], "slot").collect()
    named = with_samples(run, loader, places, "part", "sample").filter(is_repeated, pl.col("sample") >= 0)
    named = named.select("at", "epoch", identity=ROOT_INDEX)
    del places
    # A dataset that is built afresh for an epoch may number its samples afresh.
    roots = {epoch.first.roots: epoch.number for epoch in loader.epochs}
    datasets = {epoch.number: roots[epoch.first.roots] for epoch in loader.epochs}
    dataset = pl.col("epoch").replace_strict(datasets, return_dtype=pl.Int32)
    pieces = len(named) // _MOST_ROWS + 1
    for piece in range(pieces):
        own = named.filter(pl.col("identity") % pieces == piece)
        yield rows[own["at"]].hstack(own.select("epoch", "identity", dataset=dataset))


def pair_up(rows: pl.DataFrame, *within: str) -> pl.DataFrame:
    """Each visit that follows another of its sample, with `length_before` and the like."""
    group = ["identity", "dataset", *within]
    ordered = rows.sort(group, maintain_order=True)  # they come epoch by epoch
    follows = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in group)
    return ordered.with_columns(pl.col(_COMPARED).shift().name.suffix("_before")).filter(follows)


def revisits(run: Run, scan: Scan, *within: str) -> Iterator[pl.DataFrame]:
    """Pairs of visits to one sample that agree on some columns, a piece at a time."""
    return (pair_up(rows, *within) for rows in visits(run, scan, scan.rows))

"""Pairs each visit to a sample with the visit before it."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.run import Run
from ranktrace_analyzer.tokens.offenders import IDENTITY
from ranktrace_analyzer.tokens.samples import with_samples
from ranktrace_analyzer.tokens.scan import KEY, Scan

_COMPARED = ("rank", "epoch", "length", "digest", "roles")
_MOST_ROWS = 2_000_000  # that are sorted at once


def visits(run: Run, scan: Scan, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The rows whose samples come more than once, with an `identity`, in pieces that each hold all of a sample."""
    loader = scan.loader
    named = with_samples(run, loader, rows.select(*KEY[:3], "slot").with_row_index("at"), "part", "sample")
    # A dataset that is built afresh for an epoch may number its samples afresh.
    roots = {epoch.first.roots: epoch.number for epoch in loader.epochs}
    datasets = {epoch.number: roots[epoch.first.roots] for epoch in loader.epochs}
    named = named.filter(pl.col("sample") >= 0).select("at", "epoch", identity=IDENTITY)
    pieces = len(named) // _MOST_ROWS + 1
    for piece in range(pieces):
        own = named.filter(pl.col("identity") % pieces == piece)
        ordered = np.sort(own["identity"].to_numpy())
        own = own.filter(pl.col("identity").is_in(pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).implode()))
        dataset = pl.col("epoch").replace_strict(datasets, return_dtype=pl.Int32)
        yield rows[own["at"]].hstack(own.select("epoch", "identity", dataset=dataset))


def pair_up(rows: pl.DataFrame, *within: str) -> pl.DataFrame:
    """Each visit that follows another of its sample, with `length_before` and the like."""
    group = ["identity", "dataset", *within]
    ordered = rows.sort(*group, "epoch", "batch", maintain_order=True)
    follows = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in group)
    return ordered.with_columns(pl.col(_COMPARED).shift().name.suffix("_before")).filter(follows)


def revisits(run: Run, scan: Scan, *within: str) -> Iterator[pl.DataFrame]:
    """Pairs of visits to one sample that agree on some columns, a piece at a time."""
    return (pair_up(rows, *within) for rows in visits(run, scan, scan.rows))

"""The values table, read once: an index of its rows, and all their digests in one array."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace_analyzer.reading.run import Run, derived


@dataclass(frozen=True)
class Values:
    index: pl.DataFrame  # the table's other columns, with the `start` and `size` of each row's digests
    digests: np.ndarray

    def of_kind(self, *kinds: str) -> pl.DataFrame:
        return self.index.filter(pl.col("kind").is_in(kinds))

    def joined(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The digests of several rows, end to end."""
        return self.digests[np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())]


@derived
def values(run: Run) -> Values:
    table = run.read("values")
    size = pl.col("digests").list.len().cast(pl.Int64)
    if not table.select((size.fill_null(0) > 0).all()).item():
        table = table.filter(size > 0)
    digests = table["digests"].explode().fill_null(0).to_numpy() if len(table) else np.zeros(0, np.uint64)
    index = table.with_columns(pl.col("name").fill_null(""), start=size.cum_sum() - size, size=size).drop("digests")
    return Values(index, digests)

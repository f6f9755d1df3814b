"""Reduces values of any number of ranks and steps to a grid of one size."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.findings.timeline import Lane, Peak, Start

MOST_COLUMNS, MOST_ROWS = 400, 16


class Grid(NamedTuple):
    """Where the steps and ranks of one start lie."""

    first: int
    last: int
    column: int  # of the first step
    width: int  # steps to a column
    height: int  # ranks to a row

    @property
    def end(self) -> int:
        """The column after its last."""
        return self.column_of(self.last) + 1

    def column_of(self, step: int) -> int:
        return self.column + (step - self.first) // self.width

    def cells(self, values: pl.DataFrame) -> pl.DataFrame:
        """Of rows with a `rank`, a `step` and a `value`. Those of any ranks add up to those of the whole."""
        value = pl.col("value").cast(pl.Float64)
        finite, peak = pl.col("finite"), pl.col("finite").arg_max()
        return (
            values.lazy()
            .filter(pl.col("step").is_between(self.first, self.last), value.is_not_null())
            .with_columns(finite=pl.when(value.is_finite()).then(value))
            .group_by(
                row=pl.col("rank") // self.height, column=self.column + (pl.col("step") - self.first) // self.width
            )
            .agg(
                pl.col("rank", "step").get(peak),
                total=finite.sum(),
                count=finite.count(),
                peak=finite.max(),
                is_broken=finite.has_nulls(),
            )
            .collect()
        )


def lay_out(starts: Sequence[Start], ranks: int) -> list[Grid]:
    """End to end. Each start begins a column, so there may be one more for each than the most."""
    width = -(-sum(start.last - start.first + 1 for start in starts) // MOST_COLUMNS)
    grids: list[Grid] = []
    for start in starts:
        grids.append(Grid(start.first, start.last, grids[-1].end if grids else 0, width, -(-ranks // MOST_ROWS)))
    return grids


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _means(cells: pl.DataFrame, columns: int) -> list[float | None]:
    sums = cells.group_by("column").agg(pl.col("total", "count").sum())
    means = dict(sums.select("column", pl.col("total") / pl.col("count")).iter_rows())
    return [_rounded(means.get(column)) for column in range(columns)]


def lane_of(title: str, parts: Sequence[pl.DataFrame], rows: int, columns: int) -> Lane | None:
    """Of some `Grid.cells`. None if they hold nothing."""
    if not sum(map(len, parts)):
        return None
    cells = pl.concat(parts)
    finite = cells.filter(pl.col("count") > 0)
    highest = finite.sort("peak", "rank", "step", descending=[True, False, False]).unique("column", keep="first")
    peaks = {
        column: Peak(_rounded(peak) or 0.0, rank, step)
        for column, peak, rank, step in highest.select("column", "peak", "rank", "step").iter_rows()
    }
    return Lane(
        title,
        means=_means(finite, columns),
        peaks=[peaks.get(column) for column in range(columns)],
        rows=[_means(finite.filter(row=row), columns) for row in range(rows)],
        not_finite=cells.filter("is_broken")["column"].unique().sort().to_list(),
    )

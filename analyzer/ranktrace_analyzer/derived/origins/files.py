"""The user's rows as the recorder read them, and the way from a dataset's index to a line."""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from ranktrace.format.events import Root, Source
from ranktrace_analyzer.reading.run import Run, derived


class Origin(NamedTuple):
    file: str
    unit: str  # `line`, from 1; or `row`, from 0, where lines are not known or hold several
    number: int


@derived
def sources(run: Run) -> dict[int, Source]:
    """By id. The first rank records them."""
    return {source.id: source for source in run.processes[run.ranks[0]].all(Source)}


@derived
def texts_of(run: Run, source: int) -> pl.DataFrame:
    """`row`, `line`, `field` and `text`, in the order of the rows."""
    return run.table("sources").filter(rank=run.ranks[0], source=source).drop("rank", "source")


def in_file(run: Run, source: Source, rows: Iterable[int]) -> dict[int, Origin]:
    lines = texts_of(run, source.id).unique("row").select("row", "line")
    wanted = list(rows)
    if not source.rows or lines["line"].n_unique() < len(lines):
        return {row: Origin(source.name or "", "row", row) for row in wanted}
    found = lines.filter(pl.col("row").is_in(wanted)).iter_rows()
    return {row: Origin(source.name or "", "line", line) for row, line in found}


def files_of(run: Run, root: Root) -> list[Source]:
    """Those that were read into a dataset, if its indices are known to count their rows."""
    files = [source for source in sources(run).values() if source.root == root and source.name is not None]
    if len(files) == 1 and files[0].rows is None:
        return files
    return files if all(each.rows for each in files) and sum(each.rows or 0 for each in files) == root.length else []


def by_index(run: Run, root: Root, indices: Iterable[int]) -> dict[int, Origin]:
    found: dict[int, Origin] = {}
    first, wanted = 0, list(indices)
    for source in files_of(run, root):
        last = first + (source.rows or root.length or 0)
        own = in_file(run, source, (index - first for index in wanted if first <= index < last))
        found |= {first + row: origin for row, origin in own.items()}
        first = last
    return found

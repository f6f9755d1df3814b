"""Reads the sequences table a block at a time, and its list columns as flat arrays."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from ranktrace.format.arrow import Lists
from ranktrace_analyzer.reading.tables import Tables


def lists_of(column: pl.Series) -> Lists:
    """A column of lists of int32, without a copy. A null list is empty."""
    if column.null_count() == len(column):
        return Lists(np.zeros(len(column) + 1, np.int64), np.zeros(0, np.int32))
    array = column.rechunk().to_arrow()
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
    first, last = int(offsets[0]), int(offsets[-1])
    values = np.frombuffer(array.values.buffers()[1] or b"", np.int32, last - first, 4 * (array.values.offset + first))
    return Lists(offsets - first, values)


def owners(offsets: np.ndarray) -> np.ndarray:
    """For each item, the list that holds it."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def blocks(run: Tables, *columns: str, table: str = "sequences") -> Iterator[pl.DataFrame]:
    return run.blocks(table, *columns)


def by_pass[Group](
    block: pl.DataFrame, groups: Mapping[tuple[int, int], Group]
) -> Iterator[tuple[Group, pl.DataFrame]]:
    """A block's rows, split by the group of their rank and pass id. Passes in no group are left out."""
    if not len(block):
        return
    rank, pass_id = block["rank"].to_numpy(), block["pass_id"].to_numpy()
    starts = np.flatnonzero(np.append(True, (rank[1:] != rank[:-1]) | (pass_id[1:] != pass_id[:-1])))
    found = [groups.get(key) for key in zip(rank[starts].tolist(), pass_id[starts].tolist())]
    distinct = list({id(group): group for group in found}.values())
    parts = [block]
    if len(distinct) > 1:
        numbers = {id(group): number for number, group in enumerate(distinct)}
        number = np.repeat([numbers[id(group)] for group in found], np.diff(starts, append=len(block)))
        parts = block.with_columns(group=number).partition_by("group", include_key=False)
    yield from ((group, part) for group, part in zip(distinct, parts) if group is not None)

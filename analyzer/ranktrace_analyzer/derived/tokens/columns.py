"""Reads the sequences table a block at a time, and its list columns as flat arrays."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import Lists
from ranktrace_analyzer.reading.run import Run

BLOCK_BYTES = 8 * 2**20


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


def _joined(pieces: list[tuple[int, pa.Table]]) -> pl.DataFrame:
    ranks = np.repeat(np.array([rank for rank, _ in pieces], np.int32), [len(chunk) for _, chunk in pieces])
    table = pa.concat_tables([chunk for _, chunk in pieces]).combine_chunks()
    return pl.DataFrame(table).with_columns(pl.Series("rank", ranks))


def blocks(run: Run, *columns: str, table: str = "sequences") -> Iterator[pl.DataFrame]:
    """Chunks with a `rank` column. Small ones are joined, so that a thousand tiny ranks cost as little as one."""
    pieces: list[tuple[int, pa.Table]] = []
    size = 0
    for rank, chunk in run.chunks(table, *columns):
        pieces.append((rank, chunk))
        size += chunk.get_total_buffer_size()
        if size >= BLOCK_BYTES:
            yield _joined(pieces)
            pieces, size = [], 0
    if pieces:
        yield _joined(pieces)


def by_pass[Group](
    block: pl.DataFrame, groups: Mapping[tuple[int, int], Group]
) -> Iterator[tuple[Group, pl.DataFrame]]:
    """A block's rows, split by the group of their rank and pass id. Passes in no group are left out."""
    if not len(block):
        return
    rank, pass_id = block["rank"].to_numpy(), block["pass_id"].to_numpy()
    starts = np.flatnonzero(np.append(True, (rank[1:] != rank[:-1]) | (pass_id[1:] != pass_id[:-1])))
    found = [groups.get(key) for key in zip(rank[starts].tolist(), pass_id[starts].tolist())]
    distinct = {id(group): group for group in found}
    for group in distinct.values():
        if group is not None and len(distinct) == 1:
            yield group, block
        elif group is not None:
            own = np.repeat([each is group for each in found], np.diff(starts, append=len(block)))
            yield group, block.filter(pl.Series(own))

"""Replaces each digest with a serial number. Joins still work, and a guess has nothing to be checked against."""

from collections.abc import Iterable

import numpy as np
import polars as pl
import pyarrow as pa

DIGEST_COLUMNS = {"samples": ("content", "tag"), "sequences": ("digest",), "values": ("digests",)}


def digests_in(chunk: pa.Table, name: str) -> np.ndarray:
    column = chunk[name].combine_chunks()
    return pl.Series(column.flatten() if pa.types.is_list(column.type) else column).fill_null(0).to_numpy()


class Renaming:
    def __init__(self, digests: Iterable[np.ndarray], key: int) -> None:
        # Numbered as they first appear. Their own order would tell something of their values.
        distinct = pl.Series(np.concatenate([np.zeros(1, np.uint64), *digests])).unique(maintain_order=True).to_numpy()
        order = np.argsort(distinct)
        self._old, self._new = distinct[order], order.astype(np.uint64) + np.uint64(key)
        self._new[0] = 0

    def _renamed(self, digests: np.ndarray) -> np.ndarray:
        order = np.argsort(digests)  # a sorted search stays in the cache
        renamed = np.empty_like(digests)
        renamed[order] = self._new[np.searchsorted(self._old, digests[order]).clip(0, len(self._old) - 1)]
        return renamed

    def apply(self, chunk: pa.Table, table: str) -> pa.Table:
        for name in DIGEST_COLUMNS.get(table, ()):
            old = digests_in(chunk, name)
            new = self._renamed(old)
            if table == "values":
                kinds, lengths = pl.Series(chunk["kind"]), pl.Series(chunk[name]).list.len().fill_null(0).to_numpy()
                new = np.where(np.repeat((kinds == "result-index").fill_null(False).to_numpy(), lengths), old, new)
                offsets = pl.Series(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)).to_arrow()
                array = pa.ListArray.from_arrays(offsets, pl.Series(new).to_arrow())
            else:
                array = pl.Series(new).to_arrow()
            chunk = chunk.set_column(chunk.schema.get_field_index(name), name, array)
        return chunk

"""Builds Arrow batches and encodes them as append-only IPC files.

Arrays are built from buffers: `pyarrow.array` would import pandas into the job.
"""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ranktrace.format.tables import TABLES

_NUMBERS = ("int8", "int16", "int32", "int64", "uint64", "float32", "float64")
_NUMPY_TYPES = {getattr(pa, name)().id: name for name in _NUMBERS}


class Lists(NamedTuple):
    """A list column: row i holds values[offsets[i]:offsets[i + 1]]."""

    offsets: np.ndarray
    values: np.ndarray


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _buffer(values: Any, dtype: Any) -> pa.Buffer:
    return pa.py_buffer(np.ascontiguousarray(values, dtype))


def _array(kind: pa.DataType, values: Any, rows: int) -> pa.Array:
    if values is None:
        return pa.nulls(rows, kind)
    if pa.types.is_list(kind):
        if not isinstance(values, Lists):
            values = Lists(offsets_of([len(row) for row in values]), np.concatenate(values))
        children = [_array(kind.value_type, values.values, len(values.values))]
        return pa.Array.from_buffers(kind, rows, [None, _buffer(values.offsets, np.int32)], children=children)
    if pa.types.is_string(kind):
        distinct = {text: (text or "").encode(errors="replace") for text in set(values)}
        encoded, present = list(map(distinct.__getitem__, values)), [text is not None for text in values]
        valid = _buffer(np.packbits(present, bitorder="little"), np.uint8) if None in distinct else None
        offsets = _buffer(offsets_of(list(map(len, encoded))), np.int32)
        return pa.Array.from_buffers(kind, rows, [valid, offsets, pa.py_buffer(b"".join(encoded))])
    if pa.types.is_boolean(kind):
        return pa.Array.from_buffers(kind, rows, [None, _buffer(np.packbits(values, bitorder="little"), np.uint8)])
    dtype = _NUMPY_TYPES[kind.id]
    numbers = np.full(rows, values, dtype) if isinstance(values, (int, float, np.generic)) else values
    return pa.Array.from_buffers(kind, rows, [None, _buffer(numbers, dtype)])


_COLUMNS = {name: [(own, column.type) for own, column in table.columns.items()] for name, table in TABLES.items()}
BARE = {name: pa.schema(columns) for name, columns in _COLUMNS.items()}


def build(table: str, rows: int, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """A batch of `table`. A missing column is null, and a single number fills its column."""
    arrays = [_array(kind, columns.get(name), rows) for name, kind in _COLUMNS[table]]
    return pa.RecordBatch.from_arrays(arrays, schema=BARE[table])


def build_from_rows(table: str, rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
    return build(table, len(rows), dict(zip(BARE[table].names, zip(*rows))))


class Encoder:
    """Encodes one table in memory. Whoever takes the bytes appends them to a file."""

    def __init__(self, table: str, level: int = 1) -> None:
        self._sink = io.BytesIO()  # pyarrow counts its own position, so this may be emptied
        options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", level), use_threads=False)
        self._writer = pa.ipc.new_file(self._sink, BARE[table], options=options)
        self.size = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)

    def finish(self) -> None:
        self._writer.close()

    def take(self) -> bytes:
        data = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        self.size += len(data)
        return data

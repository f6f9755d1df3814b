"""Builds Arrow batches and encodes them as append-only IPC files.

Arrays are built from buffers: `pyarrow.array` would import pandas into the job.
"""

import functools
import io
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ranktrace.format.checksums import BLANKS, with_checksums
from ranktrace.format.names import JOURNAL
from ranktrace.format.tables import ANY, PRIVATE, TABLES, Column, Table

MAGIC = b"ARROW1\0\0"
STORED = TABLES | {
    JOURNAL: Table(
        "The latest rows of every table. Each record batch is one entry.",
        {
            "table": Column(pa.string(), PRIVATE, "A table's name, or `flush` in the row that ends an entry.", ANY),
            "data": Column(pa.binary(), PRIVATE, "Its rows as an Arrow stream; or a `flush` row's JSON.", ANY),
        },
    )
}

_NUMBERS = ("int8", "int16", "int32", "int64", "uint64", "float32", "float64")
_NUMPY_TYPES = {getattr(pa, name)().id: np.dtype(name) for name in _NUMBERS}
_SINK_BYTES = 2**16

Builder = Callable[[Any, int], pa.Array]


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


def _bits(values: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(values, bitorder="little"))


def _ends(items: Sequence[Any]) -> pa.Buffer:
    return pa.py_buffer(np.fromiter(itertools.accumulate(map(len, items), initial=0), np.int32, len(items) + 1))


def _lists(kind: pa.DataType, build_items: Builder, values: Any, rows: int) -> pa.Array:
    if isinstance(values, Lists):
        offsets, items = _buffer(values.offsets, np.int32), values.values
    else:
        offsets, items = _ends(values), np.concatenate(values)
    return pa.Array.from_buffers(kind, rows, [None, offsets], children=[build_items(items, len(items))])


def _strings(kind: pa.DataType, values: Any, rows: int) -> pa.Array:
    distinct = {text: (text or "").encode(errors="replace") for text in set(values)}
    encoded = list(map(distinct.__getitem__, values))
    valid = _bits([text is not None for text in values]) if None in distinct else None
    return pa.Array.from_buffers(kind, rows, [valid, _ends(encoded), pa.py_buffer(b"".join(encoded))])


def _binaries(kind: pa.DataType, values: Any, rows: int) -> pa.Array:
    return pa.Array.from_buffers(kind, rows, [None, _ends(values), pa.py_buffer(b"".join(values))])


def _booleans(kind: pa.DataType, values: Any, rows: int) -> pa.Array:
    return pa.Array.from_buffers(kind, rows, [None, _bits(values)])


def _numbers(kind: pa.DataType, dtype: np.dtype, values: Any, rows: int) -> pa.Array:
    numbers = np.full(rows, values, dtype) if isinstance(values, (int, float, np.generic)) else values
    return pa.Array.from_buffers(kind, rows, [None, _buffer(numbers, dtype)])


def _builder(kind: pa.DataType) -> Builder:
    if pa.types.is_list(kind):
        return functools.partial(_lists, kind, _builder(kind.value_type))
    if kind.id in _NUMPY_TYPES:
        return functools.partial(_numbers, kind, _NUMPY_TYPES[kind.id])
    return functools.partial({"string": _strings, "binary": _binaries, "bool": _booleans}[str(kind)], kind)


_SCHEMAS = {name: pa.schema([(own, c.type) for own, c in table.columns.items()]) for name, table in STORED.items()}
_BUILDERS = {name: [(field.name, _builder(field.type)) for field in schema] for name, schema in _SCHEMAS.items()}
BARE = {name: _SCHEMAS[name] for name in TABLES}


def build(table: str, rows: int, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """A batch of `table`. A missing column is null, and a single number fills its column."""
    arrays, declared = [], STORED[table].columns
    for name, build_array in _BUILDERS[table]:
        values = columns.get(name)
        arrays.append(pa.nulls(rows, declared[name].type) if values is None else build_array(values, rows))
    return pa.RecordBatch.from_arrays(arrays, schema=_SCHEMAS[table])


def build_from_rows(table: str, rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
    return build(table, len(rows), dict(zip(STORED[table].columns, zip(*rows))))


def numbers_in(column: pa.Array) -> np.ndarray:
    """Of a column with no null. `to_numpy` would import pandas."""
    return np.frombuffer(column.buffers()[1], _NUMPY_TYPES[column.type.id], column.offset + len(column))[
        column.offset :
    ]


def metadata_size(message: bytes | memoryview) -> int:
    """Of the message with which these bytes begin, prefix included. A schema is all metadata."""
    return 8 + struct.unpack_from("<I", message, 4)[0]


class Encoder:
    """Encodes one table in memory. Whoever takes the bytes appends them to a file."""

    def __init__(self, table: str, level: int = 1) -> None:
        self._sink = io.BytesIO()  # pyarrow counts its own position, so this may be emptied
        # Unbuffered, pyarrow would take the GIL for each buffer of each column.
        self._stream = pa.BufferedOutputStream(pa.PythonFile(self._sink, "w"), _SINK_BYTES)
        options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", level), use_threads=False)
        self._writer = pa.ipc.new_file(self._stream, _SCHEMAS[table].with_metadata(BLANKS), options=options)
        self._encoded: list[bytes | memoryview] = []
        self.schema = b""  # as it is encoded, once anything is
        self.size = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch, custom_metadata=BLANKS)
        message = self._drain()
        size = metadata_size(message)
        self._encoded += with_checksums(self.schema, bytes(message[:size]), message[size:]), message[size:]

    def finish(self) -> None:
        self._writer.close()
        footer = bytes(self._drain())
        self._encoded.append(with_checksums(self.schema, footer, b""))

    def take(self) -> bytes:
        data, self._encoded = b"".join(self._encoded), []
        self.size += len(data)
        return data

    def _drain(self) -> memoryview:
        self._stream.flush()
        data = memoryview(self._sink.getvalue())
        self._sink.seek(0)
        self._sink.truncate()
        if self.schema:
            return data
        end = len(MAGIC) + metadata_size(data[len(MAGIC) :])
        self.schema = bytes(data[len(MAGIC) : end])
        self._encoded.append(data[:end])
        return data[end:]

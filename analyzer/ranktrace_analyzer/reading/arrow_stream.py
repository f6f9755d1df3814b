"""Reads the whole record batches of an Arrow file, which may have been cut, and weighs each before decompressing it.

pyarrow allocates whatever a buffer claims to hold and has no way to ask first, so the framing is read here.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from ranktrace.format.arrow import build
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.column_limits import impossible_column
from ranktrace_analyzer.reading.file_columns import FileColumns
from ranktrace_analyzer.reading.sources import Source

CHUNK_BYTES = 16 * limits.MIB  # decompressed

_MAGIC = b"ARROW1\0\0"
_CONTINUATION = 0xFFFFFFFF
_LARGEST_METADATA = limits.MIB


class _Message(NamedTuple):
    parts: tuple[bytes, ...]
    buffer_sizes: list[int]


def _field(data: bytes, table: int, number: int) -> int | None:
    """Where a field of a FlatBuffers table lies, if it is present."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    entry = 4 + 2 * number
    offset = (
        struct.unpack_from("<H", data, layout + entry)[0] if entry < struct.unpack_from("<H", data, layout)[0] else 0
    )
    return table + offset if offset else None


def _follow(data: bytes, at: int) -> int:
    return at + struct.unpack_from("<I", data, at)[0]


def _buffer_sizes(metadata: bytes, root: int, body: bytes) -> list[int]:
    batch = _follow(metadata, _field(metadata, root, 2) or 0)
    vector = _follow(metadata, _field(metadata, batch, 2) or 0)
    count = struct.unpack_from("<I", metadata, vector)[0]
    starts, stored = np.frombuffer(metadata, "<i8", 2 * count, vector + 4).reshape(-1, 2).T
    if _field(metadata, batch, 3) is None:
        return np.maximum(stored, 0).tolist()
    if (starts & 7).any():
        raise ValueError("a buffer is misaligned")
    # A compressed buffer begins with its full size.
    claimed = np.frombuffer(body, "<i8", len(body) // 8).take(starts >> 3, mode="clip") * (stored > 0)
    return np.maximum(np.maximum(claimed, stored), 0).tolist()


def _read_message(file: IO[bytes], room: int) -> _Message | None:
    """The next message, if the `room` bytes that are left hold all of it."""
    prefix = file.read(8) if room >= 8 else b""
    if len(prefix) < 8:
        return None
    marker, size = struct.unpack("<II", prefix)
    if marker == 0:  # a machine that lost power may leave zeros at the end
        return None
    if marker != _CONTINUATION or size > _LARGEST_METADATA:
        raise ValueError("its framing is broken")
    if not size or 8 + size > room:
        return None
    metadata = file.read(size)
    root = _follow(metadata, 0)
    at = _field(metadata, root, 3)
    body_size = struct.unpack_from("<q", metadata, at)[0] if at else 0
    if not 0 <= body_size <= limits.LARGEST_RECORD_BATCH:
        raise ValueError("a record batch is too large")
    if 8 + size + body_size > room:
        return None
    body = file.read(body_size)
    sizes = _buffer_sizes(metadata, root, body) if body else []
    return _Message((prefix, metadata, body), sizes)


def _decode(stream: bytes, stored: FileColumns, table: str, columns: Sequence[str]) -> pa.Table:
    options = pa.ipc.IpcReadOptions(included_fields=stored.places(columns), use_threads=False)
    chunk = pa.ipc.open_stream(stream, options=options).read_all()
    chunk.validate(full=True)
    chunk = stored.conform(chunk, columns)
    if name := impossible_column(chunk, table):
        raise ValueError(f"its `{name}` column holds a value that no recorder writes")
    return chunk


def _weighed_pieces(
    file: IO[bytes], budget: limits.Budget, path: str, stored: FileColumns, offset: int, size: int
) -> Iterator[bytes]:
    """The whole record batches from `offset` on, several to a piece."""
    pending, at = 0, stored.token_buffer
    parts: list[bytes] = []
    while message := _read_message(file, size - offset):
        offset += sum(map(len, message.parts))
        sizes = message.buffer_sizes
        total, tokens = sum(sizes), 0 if at is None else sum(sizes[at : at + 1])
        budget.spend(path, offset, total - tokens, tokens)
        parts += message.parts
        pending += total + len(message.parts[1])
        if pending >= CHUNK_BYTES:
            yield b"".join(parts)
            parts, pending = [], 0
    if parts:
        yield b"".join(parts)


def _chunks(source: Source, path: str, table: str, columns: Sequence[str], size: int) -> Iterator[pa.Table]:
    with source.open(path) as file:
        if not _MAGIC.startswith(file.read(8)):
            raise ValueError("it is not an Arrow file")
        schema = _read_message(file, size - 8)
        if schema is None:
            return
        head = b"".join(schema.parts)
        stored = _columns_of(head, table)
        if (known := source.piece_sizes.get(path)) is not None:
            pieces: Iterator[bytes] = map(file.read, known)
        else:
            pieces = _weighed_pieces(file, source.budget, path, stored, 8 + len(head), size)
        sizes = []
        for piece in pieces:
            sizes.append(len(piece))
            yield _decode(head + piece, stored, table, columns)
        source.piece_sizes[path] = sizes


@functools.lru_cache(64)  # every rank's file begins alike
def _columns_of(head: bytes, table: str) -> FileColumns:
    return FileColumns(pa.ipc.open_stream(head).schema, table)


def empty_table(table: str) -> pa.Table:
    # Not Schema.empty_table(), which imports pandas.
    return pa.Table.from_batches([build(table, 0, {})])


def read_chunks(source: Source, path: str, table: str, columns: Sequence[str], size: int) -> Iterator[pa.Table]:
    """Some columns of the first `size` bytes of a file, a few megabytes at a time."""
    try:
        yield from _chunks(source, path, table, columns, size)
    except (pa.ArrowException, struct.error) as error:
        raise RanktraceError(f"{path} is damaged: {error}") from None

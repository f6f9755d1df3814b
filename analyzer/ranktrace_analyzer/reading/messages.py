"""The framing of an Arrow file: its whole messages, checked against their checksums and weighed.

pyarrow allocates whatever a buffer claims to hold and has no way to ask first, so the framing is read here.
Damage raises ValueError or struct.error. A file that was only cut short raises nothing.
"""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from ranktrace.format import checksums
from ranktrace.format.arrow import MAGIC
from ranktrace_analyzer.reading import limits

_CONTINUATION = 0xFFFFFFFF
_USUAL_METADATA, _LARGEST_METADATA = 2**13, limits.MIB
_END_OF_STREAM = struct.pack("<II", _CONTINUATION, 0)
_END_OF_FILE = MAGIC[:6]
_BROKEN = "its framing is broken"
_MISMATCH = "it does not match its checksum"


class Message(NamedTuple):
    metadata: bytes  # with its prefix
    body: bytes
    buffer_sizes: list[int]  # once decompressed


def _prefix(size: int) -> bytes:
    return struct.pack("<II", _CONTINUATION, size)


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


def _check_cut(rest: bytes, schema: bytes) -> None:
    """`rest` follows a prefix that promises more. If it holds a whole message, it is the prefix that is wrong."""
    sizes = range(8, min(len(rest), _USUAL_METADATA) + 1, 8) if checksums.count(rest) == 1 else ()
    is_whole = any(checksums.is_intact(schema, _prefix(size) + rest[:size]) for size in sizes)
    if is_whole or checksums.count(rest) > 1 or rest.endswith(_END_OF_FILE):
        raise ValueError(_BROKEN)


def _has_whole_footer(file: IO[bytes], schema: bytes) -> bool:
    rest = file.read(limits.LARGEST_FOOTER)
    if not rest.endswith(_END_OF_FILE):
        _check_cut(rest, schema)
        return False
    if not checksums.is_intact(schema, _END_OF_STREAM + rest):
        raise ValueError(_MISMATCH)
    return True


def _read_metadata(file: IO[bytes], prefix: bytes, schema: bytes) -> bytes | None:
    if len(prefix) < 8:
        return None
    marker, size = struct.unpack("<II", prefix)
    if marker == 0:  # a machine that lost power may leave zeros at the end
        return None
    if marker != _CONTINUATION or size > _LARGEST_METADATA:
        raise ValueError(_BROKEN)
    if len(metadata := file.read(size)) < size:
        _check_cut(metadata, schema)
        return None
    return prefix + metadata


def _read_batch(file: IO[bytes], prefix: bytes, schema: bytes, room: int) -> Message | None:
    if (metadata := _read_metadata(file, prefix, schema)) is None:
        return None
    if not checksums.is_intact(schema, metadata):
        raise ValueError(_MISMATCH)
    table = metadata[8:]
    root = _follow(table, 0)
    at = _field(table, root, 3)
    body_size = struct.unpack_from("<q", table, at)[0] if at else 0
    if not 0 <= body_size <= limits.LARGEST_RECORD_BATCH:
        raise ValueError("a record batch is too large")
    if len(metadata) + body_size > room or len(body := file.read(body_size)) < body_size:
        return None
    if not checksums.is_body_of(metadata, body):
        raise ValueError(_MISMATCH)
    return Message(metadata, body, _buffer_sizes(table, root, body) if body else [])


def read_schema(file: IO[bytes], is_stream: bool) -> bytes | None:
    """The first message of a file, if all of it is there."""
    if not is_stream and not MAGIC.startswith(file.read(len(MAGIC))):
        raise ValueError("it is not an Arrow file")
    return _read_metadata(file, file.read(8), b"")


def read_batches(file: IO[bytes], schema: bytes, end: int, is_whole: bool) -> Iterator[Message]:
    """Those that lie wholly before `end`. If `is_whole`, one of them ends there, or else a footer follows them."""
    offset = file.tell()
    while (prefix := file.read(8)) != _END_OF_STREAM and (message := _read_batch(file, prefix, schema, end - offset)):
        offset += len(message.metadata) + len(message.body)
        yield message
    has_footer = prefix == _END_OF_STREAM and _has_whole_footer(file, schema)
    if is_whole and offset < end and not has_footer:
        raise ValueError("it ends before its last record batch")

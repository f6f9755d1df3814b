"""Reads the whole record batches of an Arrow file, which may have been cut, and weighs each before decompressing it."""

import functools
import io
import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import pyarrow as pa

from ranktrace.format.arrow import build
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.column_limits import impossible_column
from ranktrace_analyzer.reading.file_columns import FileColumns
from ranktrace_analyzer.reading.messages import read_batches, read_schema
from ranktrace_analyzer.reading.sources import Source

CHUNK_BYTES = 16 * limits.MIB  # decompressed


class Span(NamedTuple):
    """Some bytes of a file. They begin with a record batch, or at 0."""

    path: str
    start: int
    end: int
    is_whole: bool  # they are known to end with a record batch or a footer, so that to fall short is damage


def _decode(stream: bytes, stored: FileColumns, table: str, columns: Sequence[str]) -> pa.Table:
    options = pa.ipc.IpcReadOptions(included_fields=stored.places(columns), use_threads=False)
    chunk = pa.ipc.open_stream(stream, options=options).read_all()
    chunk.validate(full=True)
    chunk = stored.conform(chunk, columns)
    if name := impossible_column(chunk, table):
        raise ValueError(f"its `{name}` column holds a value that no recorder writes")
    return chunk


def _weighed_pieces(
    file: IO[bytes], budget: limits.Budget, span: Span, schema: bytes, stored: FileColumns
) -> Iterator[bytes]:
    """The whole record batches from the file's position on, several to a piece."""
    pending, at, offset = 0, stored.token_buffer, file.tell()
    parts: list[bytes] = []
    for metadata, body, sizes in read_batches(file, schema, span.end, span.is_whole):
        offset += len(metadata) + len(body)
        total, tokens = sum(sizes), 0 if at is None else sum(sizes[at : at + 1])
        budget.spend(span.path, span.start, offset, total - tokens, tokens)
        parts += metadata, body
        pending += total + len(metadata)
        if pending >= CHUNK_BYTES:
            yield b"".join(parts)
            parts, pending = [], 0
    if parts:
        yield b"".join(parts)


def _chunks(file: IO[bytes], source: Source, span: Span, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
    schema = read_schema(file, not span.path.endswith(".arrow"))
    if schema is None:
        if span.is_whole:
            raise ValueError("it ends before its schema")
        return
    stored = _columns_of(schema, table)
    if span.start > file.tell():
        file.seek(span.start)
    if (known := source.piece_sizes.get(span)) is not None:
        pieces: Iterator[bytes] = map(file.read, known)
    else:
        pieces = _weighed_pieces(file, source.budget, span, schema, stored)
    sizes = []
    for piece in pieces:
        sizes.append(len(piece))
        yield _decode(schema + piece, stored, table, columns)
    source.piece_sizes[span] = sizes


@functools.lru_cache(64)  # every rank's file begins alike
def _columns_of(head: bytes, table: str) -> FileColumns:
    return FileColumns(pa.ipc.open_stream(head).schema, table)


def empty_table(table: str) -> pa.Table:
    # Not Schema.empty_table(), which imports pandas.
    return pa.Table.from_batches([build(table, 0, {})])


def read_chunks(
    source: Source, span: Span, table: str, columns: Sequence[str], held: bytes | None = None
) -> Iterator[pa.Table]:
    """Some columns, a few megabytes at a time. `held` stands in for the file."""
    try:
        with source.open(span.path) if held is None else io.BytesIO(held) as file:
            yield from _chunks(file, source, span, table, columns)
    except (pa.ArrowException, struct.error, ValueError) as error:
        raise RanktraceError(f"{span.path} is damaged: {error}") from None

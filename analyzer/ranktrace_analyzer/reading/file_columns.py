"""Matches the columns of one file, by name, with those of today's format. Other releases have more, or fewer."""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import STORED


def _buffers(kind: pa.DataType) -> int:
    return kind.num_buffers + sum(_buffers(kind.field(at).type) for at in range(kind.num_fields))


def _is_plain(kind: pa.DataType) -> bool:
    """Whether its buffers come in a known number, with no dictionary beside them."""
    if pa.types.is_list(kind):
        return _is_plain(kind.value_type)
    return pa.types.is_primitive(kind) or pa.types.is_string(kind) or pa.types.is_binary(kind)


def _widens(stored: pa.DataType, wanted: pa.DataType) -> bool:
    are_signed = pa.types.is_signed_integer(stored) and pa.types.is_signed_integer(wanted)
    return are_signed and stored.bit_width < wanted.bit_width


class FileColumns:
    """Raises ValueError if the schema cannot be that of the table."""

    def __init__(self, schema: pa.Schema, table: str) -> None:
        self._declared = STORED[table].columns
        self._places = {name: place for place, name in enumerate(schema.names)}
        misfit = f"its columns are not those of a ranktrace `{table}` table"
        if len(self._places) < len(schema) or not all(map(_is_plain, schema.types)):
            raise ValueError(misfit)
        for name, column in self._declared.items():
            if name not in self._places:
                if column.bounds is not None:
                    raise ValueError(f"{misfit}: it has no `{name}`")
            elif (stored := schema.types[self._places[name]]) != column.type and not _widens(stored, column.type):
                raise ValueError(f"{misfit}: `{name}` is {stored}, and not {column.type}")
        # The buffer that holds the token ids is the last of their column's.
        self.token_buffer: int | None = None
        if "tokens" in self._declared and "tokens" in self._places:
            self.token_buffer = sum(map(_buffers, schema.types[: self._places["tokens"] + 1])) - 1

    def places(self, names: Sequence[str]) -> list[int]:
        """Of the stored columns to read. One is always read, so that a buffer vouches for the number of rows."""
        found = sorted(self._places[name] for name in names if name in self._places)
        required = (name for name, column in self._declared.items() if column.bounds is not None)
        return found or [self._places[next(required)]]

    def conform(self, chunk: pa.Table, names: Sequence[str]) -> pa.Table:
        """These columns in today's types, with nulls for those that the file lacks."""
        columns = []
        for name in names:
            wanted = self._declared[name].type
            if name not in self._places:
                columns.append(pa.nulls(len(chunk), wanted))
            elif chunk[name].type != wanted:
                # Not pyarrow's cast, which is slow to import.
                columns.append(pl.Series(chunk[name]).cast(getattr(pl, f"Int{wanted.bit_width}")).to_arrow())
            else:
                columns.append(chunk[name])
        return pa.Table.from_arrays(columns, list(names))

"""Blocks of rows, kept in memory while there is room and then in a temporary folder."""

import contextlib
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.parallel import sizes

FOLDER_VARIABLE = "RANKTRACE_SCRATCH"

Rows = range | pl.Series  # neighbours, or any by their numbers


def _chosen(column: pl.Series, rows: Rows) -> pl.Series:
    return column.slice(rows.start, len(rows)) if isinstance(rows, range) else column.gather(rows)


class Block:
    """Some rows, as they were given."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.rows, self.schema = len(frame), frame.schema
        self._columns = {column.name: column for column in frame}

    def read(self, columns: Sequence[str], rows: Rows) -> pl.DataFrame:
        return pl.DataFrame([_chosen(self._columns[name], rows) for name in columns])

    def own_file(self) -> None:
        """Has its file, if it has one, removed with this object. Copies of it on workers only borrow the file."""


def _is_constant(column: pl.Series) -> bool:
    if nulls := column.null_count():
        return nulls == len(column)
    return column.dtype.is_integer() and column.min() == column.max()


class _Compact(Block):
    """Many columns hold one value throughout. It is kept once."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.rows, self.schema = len(frame), frame.schema
        self._constants = {each.name: each.gather([0]) for each in frame if _is_constant(each)}
        self._columns = {each.name: each for each in frame if each.name not in self._constants}
        self.path: str | None = None

    @property
    def held_bytes(self) -> int:
        return sum(int(column.estimated_size()) for column in self._columns.values())

    def move_to(self, path: str) -> None:
        """The file is not compressed, so that any slice of it can be read alone."""
        narrow = (each.shrink_dtype() if each.dtype.is_integer() else each for each in self._columns.values())
        table = pl.DataFrame(list(narrow)).to_arrow(compat_level=pl.CompatLevel.oldest())
        with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        self.path, self._columns = path, {}

    def read(self, columns: Sequence[str], rows: Rows) -> pl.DataFrame:
        constants = self._constants
        found = {name: constants[name].new_from_index(0, len(rows)) for name in columns if name in constants}
        varying = [name for name in columns if name not in found]
        if self.path is None:
            found |= {name: _chosen(self._columns[name], rows) for name in varying}
        elif varying:
            stored = pa.ipc.open_file(pa.memory_map(self.path)).get_batch(0).select(varying)
            stored = stored.slice(rows.start, len(rows)) if isinstance(rows, range) else stored.take(rows.to_arrow())
            # The rows are copied, because far more than they would count as memory while the file stays mapped.
            for name in varying:
                found[name] = pl.Series(name, pa.concat_arrays([stored[name]])).cast(self.schema[name])
        return pl.DataFrame([found[name] for name in columns])

    def own_file(self) -> None:
        if self.path is not None:
            weakref.finalize(self, _remove_file, self.path, os.getpid())


class Scratch:
    """Its folder is made when it is first needed, and is removed with it. `parent` is where, unless the user says."""

    def __init__(self, parent: Path | None = None, room: int | None = None) -> None:
        self._parent = os.environ.get(FOLDER_VARIABLE) or parent or tempfile.gettempdir()
        self._room = sizes.HELD_BYTES if room is None else room
        self._folder: str | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> str:
        """A copy in another process writes to the same folder, and holds nothing."""
        return self.folder

    def __setstate__(self, folder: Any) -> None:
        self._parent, self._room, self._folder, self._lock = os.path.dirname(folder), 0, folder, threading.Lock()

    @property
    def folder(self) -> str:
        with self._lock:
            if self._folder is None:
                try:
                    self._folder = tempfile.mkdtemp(prefix=".ranktrace-scratch-", dir=Path(self._parent).absolute())
                except OSError as error:
                    raise self._unwritable(error) from None
                weakref.finalize(self, _remove_folder, self._folder, os.getpid())
            return self._folder

    def keep(self, frame: pl.DataFrame) -> Block:
        if frame.is_empty():
            return Block(frame.clear())
        block = _Compact(frame)
        with self._lock:
            if fits := block.held_bytes <= self._room:
                self._room -= block.held_bytes
        return block if fits else self._moved(block)

    def write(self, frame: pl.DataFrame) -> Block:
        """For rows that are needed only for a while, and so should not take the room of those that stay."""
        return Block(frame.clear()) if frame.is_empty() else self._moved(_Compact(frame))

    def _moved(self, block: _Compact) -> Block:
        try:
            # A task that is run again, after its worker died, writes a file of its own.
            block.move_to(os.path.join(self.folder, uuid.uuid4().hex))
        except OSError as error:
            raise self._unwritable(error) from None
        return block

    def _unwritable(self, error: OSError) -> RanktraceError:
        cause = os.strerror(error.errno) if error.errno else error
        return RanktraceError(
            f"cannot write temporary files in {self._parent}: {cause}; name another folder in {FOLDER_VARIABLE}"
        )


def _remove_file(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # it goes with its folder at the latest
            os.remove(path)


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)

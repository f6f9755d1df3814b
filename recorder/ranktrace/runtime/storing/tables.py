"""One table's file, which grows by a piece at a time."""

import pyarrow as pa

from ranktrace.format.arrow import Encoder
from ranktrace.format.names import Ranged, table_name
from ranktrace.runtime.storing.folder import Folder

# Where files cannot be appended to, parts are merged whenever there are so many, and left alone once so large.
MOST_PARTS, PART_BYTES = 32, 16 * 2**20


class TableFile:
    def __init__(self, folder: Folder, table: str) -> None:
        self._folder, self._table, self._encoder = folder, table, Encoder(table)
        self._unwritten: list[bytes] = []
        self._written = 0
        self._small_parts: list[Ranged] = []

    @property
    def size(self) -> int:
        """Once all is written."""
        return self._encoder.size

    @property
    def backlog(self) -> int:
        return self.size - self._written

    def add(self, batch: pa.RecordBatch) -> None:
        self._encoder.add(batch)
        self._unwritten.append(self._encoder.take())

    def finish(self) -> None:
        self._encoder.finish()
        self._unwritten.append(self._encoder.take())

    def write(self) -> None:
        if not self._unwritten:
            return
        data, name = b"".join(self._unwritten), table_name(self._table)
        if not self._written:
            self._folder.create(name, data)
        elif not self._folder.append(name, data):
            part = Ranged(self._table, self._written, self.size)
            self._folder.create(part.name, self._encoder.schema + data)
            self._small_parts.append(part)
        self._unwritten, self._written = [], self.size

    def merge_parts(self) -> None:
        if not (parts := self._small_parts):
            return
        merged, schema = parts[0]._replace(end=parts[-1].end), self._encoder.schema
        size = merged.end - merged.start
        if len(parts) < MOST_PARTS and size < PART_BYTES:
            return
        if len(parts) > 1 and len(schema) + size <= self._folder.room:
            held = [self._folder.read(part.name)[len(schema) :] for part in parts]
            self._folder.create(merged.name, b"".join([schema, *held]))
            self._folder.retire(part.name for part in parts)
            self._small_parts = [merged]
        if size >= PART_BYTES:
            self._small_parts = []

"""The rows that are in no table's file yet, as uncompressed Arrow messages."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.ranges import Batches

JOINED_BYTES = 8 * 2**20  # a record batch is joined with others up to this size


@functools.cache
def _schema_message(table: str) -> bytes:
    return BARE[table].serialize().to_pybytes()


def _groups(messages: list[pa.Buffer]) -> Iterator[list[pa.Buffer]]:
    start = size = 0
    for at, message in enumerate(messages):
        if at > start and size + message.size > JOINED_BYTES:
            yield messages[start:at]
            start, size = at, 0
        size += message.size
    yield messages[start:]


def _stream(table: str, messages: list[pa.Buffer]) -> bytes:
    return b"".join([_schema_message(table), *messages])


class Rows:
    """They are copies, so the memory of the batches that they came from may be used again."""

    def __init__(self, batches: Iterable[tuple[str, pa.RecordBatch]] = ()) -> None:
        self._messages: dict[str, list[pa.Buffer]] = defaultdict(list)
        self.size = 0
        for table, batch in batches:
            message = batch.serialize()
            self._messages[table].append(message)
            self.size += message.size

    def extend(self, other: "Rows") -> None:
        for table, messages in other._messages.items():
            self._messages[table] += messages
        self.size += other.size

    def streams(self) -> list[tuple[str, bytes]]:
        return [(table, _stream(table, messages)) for table, messages in self._messages.items()]

    def joined(self) -> Batches:
        """The same rows in the same order, in few record batches."""
        batches = []
        for table, messages in self._messages.items():
            for group in _groups(messages):
                options = pa.ipc.IpcReadOptions(use_threads=False)
                rows = pa.ipc.open_stream(pa.py_buffer(_stream(table, group)), options=options).read_all()
                batches += [(table, batch) for batch in rows.combine_chunks().to_batches()]
        return batches

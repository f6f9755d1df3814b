"""The rows that a running or killed process had not yet made into a piece."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ranktrace.format.arrow import BARE, metadata_size
from ranktrace.format.names import JOURNAL, Ranged
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.arrow_stream import Span, read_chunks
from ranktrace_analyzer.reading.events import parse_json
from ranktrace_analyzer.reading.sources import Source
from ranktrace_analyzer.reading.stored.tables import path_of, ranged_files

_CODEC = "zstd"  # so that the journals of hundreds of ranks fit in memory


@dataclass
class Journal:
    path: str  # of its last file
    time: float
    is_resting: bool
    streams: dict[str, tuple[bytes, int]] = field(default_factory=dict)  # by table: compressed, and the full size

    def chunks(self, source: Source, table: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        if table in self.streams:
            compressed, size = self.streams[table]
            stream = pa.decompress(compressed, size, _CODEC, asbytes=True)
            yield from read_chunks(source, Span(f"{self.path} ({table})", 0, size, True), table, columns, stream)


def _joined(streams: list[bytes], path: str) -> tuple[bytes, int]:
    schema = streams[0][: metadata_size(streams[0].ljust(8))]
    if not all(stream.startswith(schema) for stream in streams):
        raise RanktraceError(f"{path} is damaged: its entries have different columns")
    joined = b"".join([schema, *(stream[len(schema) :] for stream in streams)])
    return pa.compress(joined, _CODEC, asbytes=True), len(joined)


def _rows(source: Source, path: str, size: int) -> Iterator[tuple[str, bytes]]:
    for chunk in read_chunks(source, Span(path, 0, size, False), JOURNAL, ["table", "data"]):
        yield from zip(chunk["table"].to_pylist(), chunk["data"].to_pylist())


def read_journal(source: Source, folder: str, flushes: int) -> Journal | None:
    """The entries that follow so many flushes, up to the first that is missing."""
    sizes = ranged_files(source, folder, JOURNAL)
    starting: dict[int, list[Ranged]] = defaultdict(list)
    for file in sorted(sizes):
        starting[file.start].append(file)
    streams: dict[str, list[bytes]] = defaultdict(list)
    last: tuple[str, bytes] | None = None
    # The file that begins with the most comes first. If its first entry was cut off, an older one stands in.
    while starting[flushes]:
        file = starting[flushes].pop()
        path, entries = path_of(folder, file.name), 0
        for table, data in _rows(source, path, sizes[file]):
            if table == "flush":
                last, entries = (path, data), entries + 1
            elif table in BARE:  # a later release may add tables
                streams[table].append(data)
        if entries:
            flushes = file.end + entries - 1
    if last is None:
        return None
    path, facts = last[0], parse_json(last[1], last[0])
    if type(time := facts.get("time")) is not float or not abs(time) < 1e12:
        raise RanktraceError(f"{path} is damaged: an entry has no possible time")
    return Journal(
        path, time, facts.get("resting") is True, {name: _joined(own, path) for name, own in streams.items()}
    )

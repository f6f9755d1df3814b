"""A table's bytes: one file, and after it the parts that a mount which cannot append leaves."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from ranktrace.format.arrow import MAGIC, metadata_size
from ranktrace.format.names import Ranged, parse_ranged, table_name
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading.arrow_stream import Span, read_chunks
from ranktrace_analyzer.reading.sources import Source, VanishedError


def ranged_files(source: Source, folder: str, table: str) -> dict[Ranged, int]:
    """With their sizes."""
    files = source.files_in(folder).items()
    return {ranged: size for name, size in files if name.startswith(f"{table}-") and (ranged := parse_ranged(name))}


def path_of(folder: str, name: str) -> str:
    return f"{folder}/{name}".lstrip("/")


class TableFiles:
    """Offsets are those that the table would have in a single file."""

    def __init__(self, source: Source, folder: str, table: str) -> None:
        self._source, self._folder, self._table = source, folder, table
        self.path = path_of(folder, table_name(table))
        self._find_files()

    @property
    def size(self) -> int:
        """As far as no byte is missing."""
        return self._parts[-1].end if self._parts else self._first_size

    def chunks(self, columns: Sequence[str], start: int, end: int, is_whole: bool = True) -> Iterator[pa.Table]:
        while start < end:
            span, shift = self._span(start, end, is_whole)
            try:
                chunks = read_chunks(self._source, span, self._table, columns)
                first = next(chunks, None)
            except VanishedError:  # it was merged with others
                if not self._source.list_again(self._folder) and span.path in self._listed_paths():
                    raise
                self._find_files()
                continue
            if first is not None:
                yield first
                del first
                yield from chunks
            start = span.end + shift

    def _listed_paths(self) -> set[str]:
        return {path_of(self._folder, name) for name in self._source.files_in(self._folder)}

    def _span(self, start: int, end: int, is_whole: bool) -> tuple[Span, int]:
        """In the file that holds `start`, and what to add to that file's offsets."""
        if start < self._first_size:
            return Span(self.path, start, min(end, self._first_size), is_whole or bool(self._parts)), 0
        for part in self._parts:
            if start < part.end:
                shift = part.start - self._schema_size
                return Span(path_of(self._folder, part.name), start - shift, min(end, part.end) - shift, True), shift
        raise RanktraceError(f"{self.path} lost its end while it was being read")

    def _find_files(self) -> None:
        self._first_size = self._source.files_in(self._folder).get(table_name(self._table), 0)
        self._parts: list[Ranged] = []
        found = ranged_files(self._source, self._folder, self._table)
        if not found or self._first_size < len(MAGIC) + 8:
            return
        with self._source.open(self.path) as file:
            self._schema_size = metadata_size(file.read(len(MAGIC) + 8)[len(MAGIC) :])
        whole = sorted(part for part, size in found.items() if size == self._schema_size + part.end - part.start)
        longest = {part.start: part for part in whole}
        # An append that failed may have left some of the first part's bytes in the first file.
        self._first_size = min(self._first_size, *(part.start for part in found))
        while part := longest.get(self.size):
            self._parts.append(part)

"""Writes redacted runs into a zip, in the layout and format of a trace folder."""

import functools
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from ranktrace.arrow_files import BARE, Encoder, build_from_rows
from ranktrace_analyzer.bundling.redaction import Redaction
from ranktrace_analyzer.bundling.renaming import DIGEST_COLUMNS, Renaming, digests_in
from ranktrace_analyzer.bundling.selection import Selection
from ranktrace_analyzer.carried import MANIFEST
from ranktrace_analyzer.reading.processes import Process
from ranktrace_analyzer.run import Run

_LEVEL = 5
_SLOW_TO_TRY = 10  # for a trace so many times the limit, the first ranks decide whether the rest would fit
_BY_BATCH = ("batches", "samples", "sequences", "calls")


class TooLargeError(Exception):
    pass


@dataclass
class Cut:
    """What stays of a run that is too large: some batches, and some kinds of event."""

    batches: Selection
    kinds: set[str]


class _Archive:
    def __init__(self, file: IO[bytes], limit: int | None, cut: Cut | None) -> None:
        self._file, self._limit, self._cut = file, limit, cut

    @functools.cached_property
    def zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self._file, "w")

    def add(self, name: str, pieces: Iterable[bytes]) -> None:
        # A fixed date: when the bundle was made is nobody's business.
        member = zipfile.ZipInfo(name)
        member.compress_type, member.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
        with self.zip.open(member, "w", force_zip64=self._limit is None or self._limit >= 2**30) as stream:
            for piece in pieces:
                stream.write(piece)
                self.check_size()

    def check_size(self, share_done: float = 1.0) -> None:
        if self._limit is not None and self._file.tell() > self._limit * min(1.0, share_done):
            raise TooLargeError

    def chunks(self, run: Run, rank: int, table: str, columns: list[str]) -> Iterator[pa.Table]:
        process, cut = run.processes[rank], self._cut
        if cut is None:
            yield from process.chunks(table, columns)
        elif table in _BY_BATCH and (run, rank) in cut.batches.places:
            keys = ["pass_id", "batch"]
            yield from process.chunks(table, columns, lambda chunk: cut.batches.covers(run, rank, chunk, keys))

    def add_table(self, path: str, table: str, chunks: Iterable[pa.Table]) -> int:
        encoder = Encoder(table, _LEVEL)

        def pieces() -> Iterator[bytes]:
            for chunk in chunks:
                for batch in chunk.combine_chunks().to_batches():
                    encoder.add(batch)
                yield encoder.take()
            encoder.finish()
            yield encoder.take()

        self.add(path, pieces())
        return encoder.size

    def add_events(self, folder: str, process: Process, sizes: dict[str, int]) -> None:
        kinds = [kind for kind in process.kinds if self._cut is None or kind in self._cut.kinds]
        rows = [
            (event["time"], kind, json.dumps({key: value for key, value in event.items() if key != "time"}))
            for kind in kinds
            for event in process.events(kind)
        ]
        rows = [*sorted(rows, key=lambda row: row[0]), (process.last_time, "flush", json.dumps(sizes))]
        self.add_table(f"{folder}/events.arrow", "events", [pa.Table.from_batches([build_from_rows("events", rows)])])


def write_archive(
    file: IO[bytes],
    redaction: Redaction,
    manifest: dict[str, Any],
    limit: int | None,
    cut: Cut | None,
    on_step: Callable[[str], None],
) -> None:
    """Raises TooLargeError as soon as it is plain that the zip will pass `limit` bytes."""
    file.seek(0)
    file.truncate()
    archive = _Archive(file, limit, cut)
    ranks = [(index, run, rank) for index, run in enumerate(redaction.runs, 1) for rank in run.ranks]
    digests = (
        digests_in(chunk, name)
        for _, run, rank in ranks
        for table, names in DIGEST_COLUMNS.items()
        for chunk in archive.chunks(run, rank, table, list(names))
        for name in names
    )
    renaming = Renaming(digests, redaction.key)
    stored = [sum(run.processes[rank].table_sizes.values()) + 1 for _, run, rank in ranks]
    with archive.zip:
        archive.add(MANIFEST, [json.dumps(manifest, default=int).encode()])
        for done, (index, run, rank) in enumerate(ranks, 1):
            on_step(f"rank {rank}")
            folder, sizes = f"attempt-{index}/rank-{rank}", {}
            for table in run.processes[rank].table_sizes:
                if cut is None or table in _BY_BATCH and (run, rank) in cut.batches.places:
                    chunks = (
                        renaming.apply(chunk, table) for chunk in archive.chunks(run, rank, table, BARE[table].names)
                    )
                    sizes[table] = archive.add_table(f"{folder}/{table}.arrow", table, chunks)
            archive.add_events(folder, run.processes[rank], sizes)
            if limit and not cut and sum(stored) > _SLOW_TO_TRY * limit:
                archive.check_size(0.04 + 1.05 * sum(stored[:done]) / sum(stored))
        for index, run in enumerate(redaction.runs, 1):
            for number, helper in enumerate(run.helpers):
                archive.add_events(f"attempt-{index}/process-{number}", helper, {})
        for launch, status in {name: status for run in redaction.runs for name, status in run.statuses.items()}.items():
            archive.add(f"launch-{launch}.json", [json.dumps({"launch": launch, "status": status}).encode()])
    archive.check_size()

"""Writes redacted runs into a zip, in the layout and format of a trace folder."""

import itertools
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE, Encoder, build_from_rows
from ranktrace_analyzer.checking.carried import MANIFEST
from ranktrace_analyzer.reading.processes import Process
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.redaction.selection import Selection

_LEVEL = 5
_SLOW_TO_TRY = 10  # for a trace so many times the limit, the first ranks decide whether the rest would fit
_BATCH = ("pass_id", "batch")
_GROUPED = ("batches", "samples", "sequences")
_BY_BATCH = (*_GROUPED, "calls")


class TooLargeError(Exception):
    pass


@dataclass
class Cut:
    """What stays of a run that is too large: some batches, and some kinds of event."""

    batches: Selection
    kinds: set[str]


def _in_order(chunk: pa.Table) -> pa.Table:
    """The recorder writes batches of one structure together, so their order would show which had the same keys."""
    places = pl.Series(chunk["pass_id"]).to_numpy().astype(np.int64) * 2**32 + pl.Series(chunk["batch"]).to_numpy()
    if (np.diff(places) >= 0).all():
        return chunk
    return chunk.take(pl.Series(np.argsort(places, kind="stable")).to_arrow())


class _Archive:
    def __init__(self, file: IO[bytes], mode: Literal["w", "a"], limit: int | None, cut: Cut | None) -> None:
        self._file, self._limit, self._cut = file, limit, cut
        self.zip = zipfile.ZipFile(file, mode)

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

    def chunks(self, run: Run, rank: int, table: str) -> Iterator[pa.Table]:
        process, cut, columns = run.processes[rank], self._cut, BARE[table].names
        chunks: Iterable[pa.Table] = ()
        if cut is None:
            chunks = process.chunks(table, columns)
        elif table in _BY_BATCH and (run, rank) in cut.batches.places:
            chunks = process.chunks(table, columns, lambda chunk: cut.batches.covers(run, rank, chunk, _BATCH))
        return map(_in_order, chunks) if table in _GROUPED else iter(chunks)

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
        rows = [row for row in process.event_rows() if self._cut is None or row[1] in self._cut.kinds]
        rows.append((process.last_time, "flush", json.dumps(sizes)))
        self.add_table(f"{folder}/events.arrow", "events", [pa.Table.from_batches([build_from_rows("events", rows)])])


def write_runs(
    file: IO[bytes], runs: list[Run], limit: int | None, cut: Cut | None, on_step: Callable[[str], None]
) -> None:
    """Raises TooLargeError as soon as it is plain that the zip will pass `limit` bytes."""
    file.seek(0)
    file.truncate()
    archive = _Archive(file, "w", limit, cut)
    ranks = [(index, run, rank) for index, run in enumerate(runs, 1) for rank in run.ranks]
    stored = [sum(run.processes[rank].table_sizes.values()) + 1 for _, run, rank in ranks]
    with archive.zip:
        for done, (index, run, rank) in enumerate(ranks, 1):
            on_step(f"rank {rank}")
            folder, sizes = f"attempt-{index}/rank-{rank}", {}
            for table in (name for name in BARE if name != "events"):
                chunks = archive.chunks(run, rank, table)
                if (first := next(chunks, None)) is not None:
                    sizes[table] = archive.add_table(f"{folder}/{table}.arrow", table, itertools.chain([first], chunks))
            archive.add_events(folder, run.processes[rank], sizes)
            if limit and not cut and sum(stored) > _SLOW_TO_TRY * limit:
                archive.check_size(0.04 + 1.05 * sum(stored[:done]) / sum(stored))
        for index, run in enumerate(runs, 1):
            for number, helper in enumerate(run.helpers):
                archive.add_events(f"attempt-{index}/process-{number}", helper, {})
        for launch, status in {name: status for run in runs for name, status in run.statuses.items()}.items():
            archive.add(f"launch-{launch}.json", [json.dumps({"launch": launch, "status": status}).encode()])
    archive.check_size()


def add_manifest(file: IO[bytes], manifest: dict[str, Any], limit: int | None) -> None:
    archive = _Archive(file, "a", limit, None)
    with archive.zip:
        archive.add(MANIFEST, [json.dumps(manifest, default=int).encode()])
    archive.check_size()

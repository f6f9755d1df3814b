"""Writes weeks of one rank in seconds: the rows of a short recording go to the store again and again, renumbered.

Each lot is about as much as becomes a piece in a real run, so the files are a real run's. Only the journal is left out.
"""

import json
import sys
import time
from pathlib import Path

import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.runtime.storing import store
from ranktrace.settings import DEFAULT_MAX_SIZE, TOKEN_SHARE
from ranktrace_analyzer import Trace
from ranktrace_analyzer.reading.processes import StoredProcess
from ranktrace_analyzer.reading.sources import Source

STEPS = 3 * 7 * 24 * 3600
_TABLES = ("batches", "samples", "sequences", "calls", "updates", "losses")
_SAMPLED_EVENTS = ("loss", "scoring", "gradients")
_COUNTERS = ("batch", "step", "call", "time", "asked")
_FIRST_BATCH = 128  # the recorder looks more closely at the first few


def _batch(table, frame):
    return table, pa.table(frame).cast(BARE[table]).combine_chunks().to_batches()[0]


def _lot(tables, events):
    """The rows and events of as many steps as fill a piece, and that number."""
    size = sum(_batch(table, frame)[1].nbytes for table, frame in tables.items()) / len(tables["batches"])
    steps = int(store.PIECE_BYTES / size) + 1
    is_inside = pl.col("batch").is_between(_FIRST_BATCH, _FIRST_BATCH + steps - 1)
    rows = {table: frame.filter(is_inside) for table, frame in tables.items()}
    assert len(rows["batches"]) == steps, "the recording is too short"
    times = rows["batches"]["time"]
    sampled = events.filter(pl.col("kind").is_in(_SAMPLED_EVENTS), pl.col("time").is_between(times.min(), times.max()))
    return rows | {"events": sampled}, steps


def write(recorded, folder, can_append):
    (rank,) = recorded.glob("*/")
    tables = {table: pl.read_ipc(rank / f"{table}.arrow") for table in _TABLES}
    events = pl.read_ipc(rank / "events.arrow")
    lot, steps = _lot(tables, events)
    own = store.Store(str(folder / "rank-0"), DEFAULT_MAX_SIZE, DEFAULT_MAX_SIZE // TOKEN_SHARE)
    own.folder.can_append = can_append
    own.add([_batch("events", events.filter(~pl.col("kind").is_in([*_SAMPLED_EVENTS, "piece", "flush", "end"])))])
    for first in range(0, STEPS, steps):
        shift = first - _FIRST_BATCH
        shifted = {
            table: frame.with_columns(pl.col(name) + shift for name in _COUNTERS if name in frame.columns)
            for table, frame in lot.items()
        }
        own.add([_batch(table, frame) for table, frame in shifted.items() if len(frame)])
        own.write()
        own.tidy(is_last=True)  # in a real run, minutes pass before the next
    own.finish()
    own.write()


def _cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def measure(folder):
    Trace(folder)  # imports
    process = StoredProcess(Source(folder), "rank-0")

    def read(own):
        return [len(chunk) for table in _TABLES for chunk in own.chunks(table, BARE[table].names)]

    return {
        "bytes": sum(file.stat().st_size for file in folder.rglob("*.arrow*")),
        "files": len(list(folder.rglob("*.arrow*"))),
        "open": _cpu_seconds(lambda: Trace(folder)),
        "again": _cpu_seconds(lambda: StoredProcess(Source(folder, earlier=process.source), "rank-0")),
        "window": _cpu_seconds(lambda: read(process.near(range(STEPS // 2, STEPS // 2 + 100)))),
        "whole": _cpu_seconds(lambda: read(process)),
    }


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "usual")
    print(json.dumps(measure(Path(sys.argv[2]))))

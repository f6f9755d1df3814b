"""Makes a whole cluster's trace from that of its first rank, far faster than each rank could be played."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from ranktrace.format.arrow import BARE, Encoder, build_from_rows
from ranktrace.format.digest import mix
from ranktrace_analyzer.reading.processes import StoredProcess
from ranktrace_analyzer.reading.sources import Source


def _write(folder, name, table, flushes):
    encoder = Encoder(name)
    for batch in table.to_batches(len(table) // flushes + 1):
        encoder.add(batch)
    encoder.finish()
    return (folder / f"{name}.arrow").write_bytes(encoder.take())


def _samples_of(rank, first):
    """A rank is given the neighbours of the first one's samples, and they have contents of their own."""
    changed = {name: first[name].to_numpy() + rank for name in ("position", "sample") if first[name][0].as_py() >= 0}
    changed["content"] = mix(first["content"].to_numpy() + np.uint64(rank))
    return pa.table([changed.get(name, first[name]) for name in first.column_names], schema=first.schema)


def _events_of(rank, first):
    for time, kind, text in first:
        if kind in ("process", "pass"):
            event = json.loads(text)
            for holder in (event, *(layer["settings"] for layer in event.get("chain", ()))):
                if "rank" in holder:
                    holder["rank"] = rank
            yield time, kind, json.dumps(event)
        elif rank == 0 or kind != "tokenizer-file":
            yield time, kind, text


def copy_ranks(recorded, folder, ranks, flushes):
    """Only samples and events differ between ranks. The other files are hard links, so they take no room."""
    (own,) = {events.parent.name for events in Path(recorded).glob("*/events.arrow")}
    process = StoredProcess(Source(Path(recorded)), own)
    tables = {
        name: pa.concat_tables(chunks).combine_chunks()
        for name in BARE.keys() - {"events"}
        if (chunks := list(process.chunks(name, BARE[name].names)))
    }
    samples, events, sizes = tables.pop("samples"), sorted(process.event_rows()), {}
    for rank in range(ranks):
        (target := Path(folder, f"rank-{rank}")).mkdir(parents=True)
        for name, table in tables.items():
            if rank == 0:
                sizes[name] = _write(target, name, table, flushes)
            else:
                os.link(Path(folder, "rank-0", f"{name}.arrow"), target / f"{name}.arrow")
        sizes["samples"] = _write(target, "samples", _samples_of(rank, samples), flushes)
        rows = [*_events_of(rank, events), *[(process.last_time, "flush", json.dumps(sizes))] * flushes]
        _write(target, "events", pa.Table.from_batches([build_from_rows("events", rows)]), flushes)

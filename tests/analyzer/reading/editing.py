"""Unpacks an example bundle, and rewrites its files."""

import json
import zipfile

import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE, Encoder
from ranktrace_analyzer.redaction.views import as_arrow
from traces.cases import FOLDER


def unpack(example, folder):
    with zipfile.ZipFile(FOLDER / f"{example}.zip") as opened:
        opened.extractall(folder)
    return folder


def rank_folder(folder, rank=0):
    return folder / "attempt-1" / f"rank-{rank}"


def read_table(folder, table):
    return pl.DataFrame(pa.ipc.open_file((folder / f"{table}.arrow").read_bytes()).read_all())


def write_bytes(folder, table, data):
    """Replace a table's file, and have the events vouch for its new size."""
    (folder / f"{table}.arrow").write_bytes(data)
    if table != "events":
        edit_events(folder, "flush", lambda sizes: sizes | {table: len(data)})


def write_table(folder, table, frame):
    encoder = Encoder(table)
    # An example was recorded before the latest columns were added.
    whole = frame.select(name if name in frame.columns else pl.lit(None).alias(name) for name in BARE[table].names)
    for batch in as_arrow(whole, table).to_batches():
        encoder.add(batch)
    encoder.finish()
    write_bytes(folder, table, encoder.take())


def edit_events(folder, kind, edit):
    """`edit` maps an event to a new one, or to raw text."""
    events = read_table(folder, "events")
    edited = (edit(json.loads(text)) if own == kind else text for _, own, text in events.iter_rows())
    texts = [each if isinstance(each, str) else json.dumps(each) for each in edited]
    write_table(folder, "events", events.with_columns(data=pl.Series(texts)))

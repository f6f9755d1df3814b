"""A run as a bundle shows it. Rules can be run on this view, and it is what gets written."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.arrow_files import BARE
from ranktrace_analyzer.bundling.events import KEPT_KEYS, public_event
from ranktrace_analyzer.bundling.selection import Selection
from ranktrace_analyzer.bundling.tables import public_records, public_samples, public_values
from ranktrace_analyzer.bundling.tokens import blank_sequences
from ranktrace_analyzer.reading.attempts import Attempt
from ranktrace_analyzer.reading.processes import Event, Process, RowFilter
from ranktrace_analyzer.run import Run

# The columns that redaction changes. Reading others needs none.
_PRIVATE = {
    "samples": {"label", "id"},
    "sequences": {"tokens", "padding_max", "last_label", "label_max"},
    "values": {"name", "digests"},
    "records": {"name", "id"},
}


def as_arrow(frame: pl.DataFrame, table: str) -> pa.Table:
    return frame.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(BARE[table])


class Redaction:
    """Holds what must stay consistent over a bundle: its clock, its names, and whose text it keeps."""

    def __init__(self, runs: Sequence[Run], text: Selection) -> None:
        self.text = text
        self.start = min(process.info["started"] for run in runs for process in (*run.processes.values(), *run.helpers))
        # Digests become numbers from here on, so that no two bundles agree on one.
        self.key = int.from_bytes(os.urandom(7), "little") + 2**60
        self._numbers: dict[str, dict[Any, int]] = defaultdict(dict)
        self.runs = [self._redact(run, index) for index, run in enumerate(runs, 1)]
        for index, run in enumerate(self.runs):
            run.earlier, run.is_last = self.runs[:index], runs[index].is_last

    def number(self, kind: str, value: Any) -> int:
        numbers = self._numbers[kind]
        number = numbers.setdefault(value, len(numbers) + 1)
        return self.key - number if kind == "digest" else number

    def launch(self, name: str) -> str:
        return str(self.number("launch", name))

    def _redact(self, run: Run, index: int) -> Run:
        ranks: dict[int, Process] = {
            rank: _Redacted(self, run, index, own, rank) for rank, own in run.processes.items()
        }
        helpers: list[Process] = [_Redacted(self, run, index, helper, None) for helper in run.helpers]
        statuses = {self.launch(name): status for name, status in run.statuses.items()}
        return Run(Attempt(run.world, ranks, helpers), statuses, run.stated_layout)


class _Redacted(Process):
    def __init__(self, redaction: Redaction, run: Run, index: int, process: Process, rank: int | None) -> None:
        self._redaction, self._run, self._process, self._rank = redaction, run, process, rank
        self.cut, self.table_sizes = process.cut, process.table_sizes if rank is not None else {}
        self.last_time = process.last_time - redaction.start
        self._texts = {kind: [] for kind in process.kinds if kind in KEPT_KEYS}
        if redaction.text.has_any and "tokenizer-file" in process.kinds:
            self._texts["tokenizer-file"] = []
        self.info = public_event("process", process.info, redaction.number) | {
            "run": f"run-{index}",
            "run_named": True,
            "launch": redaction.launch(process.info["launch"]),
            "started": process.info["started"] - redaction.start,
            "layout": list(run.stated_layout.items()),
            "keyed": redaction.key,
            "time": process.events("process")[0]["time"] - redaction.start,
        }
        self._parsed = {"process": [self.info]}

    def events(self, kind: str) -> list[Event]:
        if kind not in self._parsed:
            self._parsed[kind] = [
                (event if kind == "tokenizer-file" else public_event(kind, event, self._redaction.number))
                | {"time": event["time"] - self._redaction.start}
                for event in (self._process.events(kind) if kind in self._texts else ())
            ]
        return self._parsed[kind]

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        is_private = _PRIVATE.get(table, set()) & {*columns}
        for chunk in self._process.chunks(table, BARE[table].names if is_private else columns, where):
            if is_private:
                chunk = self._public(table, chunk).select(list(columns))
            if "time" in columns:
                times = (pl.Series(chunk["time"]) - self._redaction.start).to_arrow()
                chunk = chunk.set_column(chunk.schema.get_field_index("time"), "time", times)
            yield chunk

    def _public(self, table: str, chunk: pa.Table) -> pa.Table:
        run, rank, number = self._run, self._rank or 0, self._redaction.number
        if table == "sequences":
            return blank_sequences(run, rank, chunk, self._keeps_text(chunk))
        frame = pl.DataFrame(chunk)
        if table == "samples":
            return as_arrow(public_samples(run, frame, self._keeps_text(chunk)), table)
        return as_arrow(
            public_values(run, frame, number) if table == "values" else public_records(frame, number), table
        )

    def _keeps_text(self, chunk: pa.Table) -> np.ndarray:
        return self._redaction.text.covers(self._run, self._rank or 0, chunk, ("pass_id", "batch", "slot"))

"""Feeds a store rows whose right reading is known, on a disk that can misbehave."""

import errno
import io
import os

import numpy as np

from ranktrace.format.arrow import Lists, build, build_from_rows
from ranktrace.format.events import Gradients, ProcessInfo, event_values
from ranktrace.format.tables import FORMAT_VERSION
from ranktrace.runtime.storing import folder
from ranktrace_analyzer.reading.processes import StoredProcess
from ranktrace_analyzer.reading.sources import Source

NAME, ROWS, TOKENS = "rank-0", 2, 8
_WHO = {"recorder": "0", "run": "run", "launch": "launch", "restart": 0, "started": 0.0, "rank": 0, "world": 1}
_HOW = {"run_named": False, "in_group": False, "child": False, "id_field": None, "layout": [], "missing_hooks": []}


def events(*own):
    return "events", build_from_rows("events", [event_values(event) for event in own])


def identity():
    return events(ProcessInfo(format=FORMAT_VERSION, versions={}, **_WHO, **_HOW))


def delivery(batch, step, pass_id=0, tokens=TOKENS):
    ids = np.random.default_rng(batch).integers(50_000, size=ROWS * tokens)
    place = {"pass_id": pass_id, "batch": batch}
    sequences = {"row": np.arange(ROWS), "slot": 0, "side": 0, "length": tokens, "label_kind": 0}
    sequences["tokens"] = Lists(np.arange(ROWS + 1) * tokens, ids)
    about = {"time": float(step), "step": step, "structure": 0, "shapes": ["[]"], "rows": ROWS, "samples": ROWS}
    return [("batches", build("batches", 1, place | about)), ("sequences", build("sequences", ROWS, place | sequences))]


def update(batch, step, pass_id=0):
    return "updates", build_from_rows("updates", [("step", step + 0.5, step, pass_id, batch)])


def flush_of(step, tokens=TOKENS):
    """Step n trains on batch n. The first flush is step 0."""
    rows = [*delivery(step, step, tokens=tokens), update(step, step), events(Gradients(step, True))]
    return rows if step else [identity(), *rows]


def opened(path):
    return StoredProcess(Source(path), NAME)


def column(process, table, name):
    return [value for chunk in process.chunks(table, [name]) for value in chunk[name].to_pylist()]


def steps_in(process):
    """How many it holds. Every table must hold exactly those, once each and in order."""
    steps = list(range(len(process.all(Gradients))))
    assert [event.step for event in process.all(Gradients)] == steps
    assert column(process, "batches", "step") == column(process, "updates", "step") == steps
    assert column(process, "sequences", "batch") == np.repeat(steps, ROWS).tolist()
    return len(steps)


class Disk:
    """Stands between a store and real files. `before(operation)` is called ahead of each change, and may raise.

    With `appends=False` it is like Mountpoint for S3: a file that exists cannot be opened for writing.
    """

    def __init__(self, monkeypatch, appends=True, before=lambda operation: None):
        self.appends, self.before = appends, before
        monkeypatch.setattr(folder, "open", self._open, raising=False)
        monkeypatch.setattr(folder, "os", self)

    def __getattr__(self, name):
        return getattr(os, name)

    def unlink(self, path):
        self.before("delete")
        os.unlink(path)

    def _open(self, path, mode, opener=None):
        if mode == "rb":
            return open(path, mode)
        if not self.appends and os.path.exists(path):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        self.before("open")
        file = _TornFile(path, mode, opener=opener)
        file.disk = self
        return file


class _TornFile(io.FileIO):
    def write(self, data):
        for half in (data[: len(data) // 2], data[len(data) // 2 :]):
            self.disk.before("write")
            super().write(half)
        self.disk.before("close")

"""Compares what a loss or a model was really given with the delivered batch, because a step may shift or edit it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot, take

if TYPE_CHECKING:
    from ranktrace.capture.passes import BatchRef
    from ranktrace.runtime.recording import Recording

FIRST_BATCHES = 8
LATER_INTERVAL = 128
MOST_PER_BATCH = 6
MOST_KEPT, KEPT_BYTES = 32, 16 * 2**20


def is_probed(batch: int) -> bool:
    return batch < FIRST_BATCHES or batch % LATER_INTERVAL == 0


def keep_for_probes(recording: Recording, batch: BatchRef, fields: dict[str, Snapshot]) -> None:
    """A job may read many batches before it uses one, so the oldest give up their copies."""
    batch.integers = {path: value for path, value in fields.items() if value.has_array and "int" in value.dtype}
    waiting = recording.probed
    waiting.append(batch)
    sizes = [sum(value.size for value in (each.integers or {}).values()) for each in list(waiting)]
    while len(sizes) > 1 and (sum(sizes) > KEPT_BYTES or len(sizes) > MOST_KEPT):
        sizes.pop(0)
        waiting.popleft().integers = None


def _relation(given: np.ndarray, field: np.ndarray) -> str | None:
    given = given.ravel()
    field = field[:, 0] if field.ndim == 3 and field.shape[1] == 1 else field
    if field.ndim == 2 and field.shape[1] > 1:
        if np.array_equal(given, field[:, 1:].ravel()):
            return "shifted"
        if given.size == field.size and not np.array_equal(given, field.ravel()):
            rows = given.reshape(field.shape)
            return "shifted" if np.array_equal(rows[:, :-1], field[:, 1:]) else None
    return "same" if np.array_equal(given, field.ravel()) else None


def encode_probes(probes: list[Probe]) -> Iterator[Output]:
    for probe in probes:
        given = probe.given.array()
        relations = {path: _relation(given, value.array()) for path, value in probe.fields.items()}
        yield event_row("loss", probe.facts | {"relations": {path: how for path, how in relations.items() if how}})


class Probe:
    encoder = staticmethod(encode_probes)

    def __init__(self, given: Snapshot, batch: BatchRef, facts: dict[str, Any]) -> None:
        self.given, self.size = given, given.size
        self.fields = batch.integers or {}
        self.size += sum(value.size for value in self.fields.values()) if batch.probes == 1 else 0
        self.facts = facts | {"pass_id": batch.pass_id, "batch": batch.batch, "size": int(np.prod(given.shape))}

    def ready(self) -> bool:
        return self.given.ready() and all(value.ready() for value in self.fields.values())


def probe(recording: Recording, batch: BatchRef, given: Any, **facts: Any) -> None:
    if batch.integers is None or batch.probes >= MOST_PER_BATCH:
        return
    if isinstance(given, torch.Tensor) and not given.dtype.is_floating_point:
        batch.probes += 1
        if (snapshot := take(given)).has_array:
            job = Probe(snapshot, batch, facts)
            recording.put(job, job.size)

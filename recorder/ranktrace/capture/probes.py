"""On a few batches, keeps what a model, an embedding or a loss was given, because a step may shift or edit a batch."""

import math
from collections import deque
from typing import Any

import torch

from ranktrace.encode.probes import Comparison
from ranktrace.format.events import Probe
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.snapshot import Snapshot, take

FIRST_BATCHES = 8
LATER_INTERVAL = 128
MOST_PER_BATCH, MOST_LOOKUPS = 6, 3
MOST_KEPT, KEPT_BYTES = 32, 16 * 2**20


class _Waiting(deque[BatchRef]):
    """The batches that keep copies of their fields, oldest first."""


def is_probed(batch: int) -> bool:
    return batch < FIRST_BATCHES or batch % LATER_INTERVAL == 0


def keep_for_probes(recording: Recording, batch: BatchRef, fields: dict[str, Snapshot]) -> None:
    """A job may read many batches before it uses one, so the oldest give up their copies."""
    batch.integers = {path: value for path, value in fields.items() if value.has_array and "int" in value.dtype}
    waiting = recording.notes(_Waiting)
    waiting.append(batch)
    sizes = [sum(value.size for value in (each.integers or {}).values()) for each in list(waiting)]
    while len(sizes) > 1 and (sum(sizes) > KEPT_BYTES or len(sizes) > MOST_KEPT):
        sizes.pop(0)
        waiting.popleft().integers = None


def probe(recording: Recording, batch: BatchRef, given: Any, given_to: str, **facts: Any) -> None:
    fields = batch.integers
    if fields is None or not isinstance(given, torch.Tensor) or given.dtype.is_floating_point:
        return
    if given_to == "embedding":
        batch.lookups += 1
    else:
        batch.probes += 1
    has_room = batch.lookups <= MOST_LOOKUPS if given_to == "embedding" else batch.probes <= MOST_PER_BATCH
    if has_room and (snapshot := take(given)).has_array:
        size = snapshot.size
        if batch.probes + batch.lookups == 1:  # the first keeps the batch's copies alive
            size += sum(value.size for value in fields.values())
        event = Probe(given_to, batch.pass_id, batch.batch, {}, math.prod(snapshot.shape), **facts)
        recording.put(Comparison(snapshot, fields, event, size), size)

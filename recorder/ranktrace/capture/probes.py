"""On a few batches, keeps what a model, an embedding or a loss was given, because a step may shift or edit a batch."""

import math
from collections import deque
from typing import Any

import numpy as np
import torch

from ranktrace.encode.probes import Comparison
from ranktrace.format.events import Probe
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.field_names import names_tokens, role_by_name
from ranktrace.tensors.snapshot import Snapshot, take

FIRST_BATCHES = 8
LATER_INTERVAL = 128
MOST_PER_BATCH, MOST_LOOKUPS = 8, 5
MOST_KEPT, KEPT_BYTES = 256, 16 * 2**20
KEPT_FLOAT_BYTES = 2**20  # of one field
EARLY_WRITES, WRITE_SECONDS = 2, 0.5  # for each field
_LABELS = ("labels", "shift_labels")
_UNSIGNED = {"int64": np.uint64, "int32": np.uint32}


class _Kept(deque[tuple[BatchRef, int]]):
    """The batches that keep copies of their fields, oldest first, each with the size of those."""

    size = 0


def note_use(batch: BatchRef) -> None:
    """The first batches that are used are probed, since a resume may throw away the first that are read."""
    if batch.is_probed is None:
        batch.is_probed = batch.owner.used < FIRST_BATCHES or batch.owner.used % LATER_INTERVAL == 0
        batch.owner.used += 1


def keep_copies(recording: Recording, batch: BatchRef, fields: dict[str, Snapshot]) -> None:
    """A job may read many batches before it uses one, so the oldest give up their copies."""
    batch.copies, size = {}, 0
    for path, value in fields.items():
        if value.has_array and (value.size <= KEPT_FLOAT_BYTES or "float" not in value.dtype):
            batch.copies[path] = value
            size += value.size
    kept = recording.notes(_Kept)
    with recording.lock:  # several threads may deliver
        kept.append((batch, size))
        kept.size += size
        while len(kept) > 1 and (kept.size > KEPT_BYTES or len(kept) > MOST_KEPT):
            oldest, size = kept.popleft()
            oldest.copies, oldest.gathered = None, ()
            kept.size -= size


def write_if_beyond(recording: Recording, batch: BatchRef, limit: int, dimensions: int) -> None:
    """After an id that a device cannot look up, NCCL aborts the process before the next flush."""
    for path, value in (batch.copies or {}).items():
        if len(value.shape) != dimensions or value.dtype not in _UNSIGNED or not value.size:
            continue
        # On the host a bad label raises, and only a device makes it worth the look.
        role = role_by_name(path)
        if (role is None or (role in _LABELS and torch.cuda.is_initialized())) and value.ready():
            # Seen as unsigned, a negative id is a very large one.
            ids = value.array().view(_UNSIGNED[value.dtype]) if names_tokens(path) else value.array()
            # `max` takes several times as long to start.
            if ids.item(ids.argmax()) >= limit and recording.counts["early writes", path] < EARLY_WRITES:
                recording.counts["early writes", path] += 1
                recording.write_now(WRITE_SECONDS)


def probe(recording: Recording, batch: BatchRef, given: Any, given_to: str, **facts: Any) -> None:
    if batch.copies is None or not isinstance(given, torch.Tensor) or given.dtype.is_floating_point:
        return
    fields = {path: value for path, value in batch.copies.items() if "int" in value.dtype}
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
        may_be_slice = given_to == "input" and not batch.matched and recording.group_rank is not None
        recording.put(Comparison(snapshot, fields, event, size, may_be_slice), size)

"""Records model calls, backward passes and optimizer steps, as they are made or as a CUDA graph replays them."""

import time
import weakref
from typing import Any, NamedTuple

import torch

from ranktrace.capture.model_facts import Embeddings
from ranktrace.capture.probes import note_use, write_if_beyond
from ranktrace.runtime.recording import BatchRef, Recording

RECORDED_CALLS = 64  # of one batch


class Call(NamedTuple):
    model: int
    grad: bool
    training: bool


class Capture:
    """What the job does while a CUDA graph is captured, and so what each replay of it does."""

    def __init__(self) -> None:
        self.calls: list[tuple[Call, list[Any]]] = []  # each with weak references to its static inputs
        self.losses: list[torch.Tensor | None] = []  # one for each backward pass; a replay overwrites the number
        self.optimizers: list[int] = []

    def add_call(self, call: Call, tensors: list[torch.Tensor]) -> None:
        # The job fills a buffer, of which the model may have been given a passing view.
        buffers = [*tensors, *(tensor._base for tensor in tensors if tensor._base is not None)]
        self.calls.append((call, [weakref.ref(buffer) for buffer in buffers]))


def record_call(
    recording: Recording, call: Call, matched: BatchRef | None, received: int = -1
) -> tuple[BatchRef | None, int | None]:
    """The batch that is credited with the call, and the call's number if it was recorded."""
    batch = recording.consumed = matched or recording.latest
    if call.grad:
        recording.learning, recording.learnt_since_step = batch, True
        if batch is not None:
            batch.spent_at, batch.owner.has_gradients = None, True
    if batch is None or batch.calls >= RECORDED_CALLS:
        return batch, None
    note_use(batch)
    batch.calls += 1
    batch.matched |= matched is not None
    number, is_joined = recording.number("call"), recording.open_joins > 0
    place = batch.pass_id, batch.batch
    row = (number, time.time(), recording.step, *call, is_joined, *place, matched is not None, received)
    recording.put(("calls", row))
    if batch.calls == 1 and (embeddings := recording.notes(Embeddings).get(call.model)):
        write_if_beyond(recording, batch, embeddings, 2)
    return batch, number


def batch_of_backward(recording: Recording) -> BatchRef | None:
    """That of the last call with gradients. A model inside a compiled function is called unseen, on the latest."""
    batch, latest = recording.learning, recording.latest
    if latest is not None and (batch is None or batch.spent_at not in (None, recording.place)):
        batch = recording.learning = latest
        note_use(batch)
    if batch is not None:
        batch.spent_at = recording.place
    return batch


def learning_place(recording: Recording) -> tuple[int, int]:
    batch = recording.learning
    return (batch.pass_id, batch.batch) if batch else (-1, -1)


def loss_place(recording: Recording) -> tuple[int, int, int]:
    """With the number of the batch's last backward pass."""
    backwards = recording.learning.backwards if recording.learning else 0
    return *learning_place(recording), max(backwards - 1, 0)


def _record_update(recording: Recording, kind: str) -> None:
    if recording.latest is not None:
        recording.put(("updates", (kind, time.time(), recording.step, *learning_place(recording))))


def record_backward(recording: Recording) -> None:
    recording.learnt_since_step = True
    if recording.learning is not None:
        recording.learning.backwards += 1
    _record_update(recording, "backward")


def record_step(recording: Recording, optimizer: int) -> None:
    # Several optimizers that step on one batch make one step, and so does one that steps for each group of weights.
    leads = optimizer == recording.last_optimizer or recording.has_new_optimizer
    if recording.batch_since_step or (leads and recording.learnt_since_step):
        _record_update(recording, "step")
        recording.optimizer_steps += 1
        recording.batch_since_step = recording.learnt_since_step = recording.has_new_optimizer = False
        recording.last_optimizer = optimizer
        if (batch := recording.learning or recording.consumed) is not None:
            batch.owner.trains = True
        if Recording.on_step:
            Recording.on_step(recording)

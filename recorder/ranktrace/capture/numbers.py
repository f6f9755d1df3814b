"""Keeps the few numbers from which an evaluation's figure is made: its losses, and what ranks send to merge them."""

from typing import Any

import numpy as np
import torch

from ranktrace.encode.numbers import Numbers
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.containers import mapping_of
from ranktrace.tensors.snapshot import is_plain, is_tracing, take

MOST_REDUCED = 1024  # a confusion matrix counts samples too
MOST_GATHERED = 16
_MOST_DEPTH = 2


def evaluated_batch(recording: Recording) -> BatchRef | None:
    """That of the last model call, if several ranks run and it was an evaluation's."""
    batch = recording.consumed
    if batch is None or not batch.is_evaluated or batch.owner.trains or state.thread.scoring is not None:
        return None
    return batch if recording.group_rank and recording.group_rank[1] > 1 else None


def _put(
    recording: Recording, batch: BatchRef, kind: str, collective: int, values: list[Any], is_mean: bool = False
) -> None:
    parts = [take(each.detach().flatten() if isinstance(each, torch.Tensor) else np.array([each])) for each in values]
    if parts and all(part.has_array for part in parts):
        recording.put(Numbers(kind, (batch.pass_id, batch.batch), collective, parts, is_mean))


def _leaves(value: Any, depth: int = 0) -> list[Any] | None:
    """The numbers in an object, or None if it holds anything large or unknown."""
    if isinstance(value, torch.Tensor):
        return [value] if is_plain(value) and value.numel() <= MOST_GATHERED else None
    if type(value) in (int, float) or isinstance(value, np.number):
        return [value]
    items = list(dict.values(mapping)) if (mapping := mapping_of(value)) is not None else value
    if type(items) not in (list, tuple) or len(items) > MOST_GATHERED or depth >= _MOST_DEPTH:
        return None
    found = [_leaves(item, depth + 1) for item in items]
    return None if any(each is None for each in found) else [leaf for each in found for leaf in each or ()]


def record_gathered(recording: Recording, collective: int, sent: Any) -> None:
    if (batch := evaluated_batch(recording)) is not None:
        _put(recording, batch, "gather", collective, _leaves(sent) or [])


def record_reduced(recording: Recording, collective: int, sent: Any, operation: Any) -> None:
    batch, operations = evaluated_batch(recording), torch.distributed.ReduceOp
    if batch is not None and isinstance(sent, torch.Tensor) and is_plain(sent) and sent.numel() <= MOST_REDUCED:
        if operation is None or operation == operations.SUM:
            _put(recording, batch, "sum", collective, [sent])
        elif operation == operations.AVG:
            _put(recording, batch, "avg", collective, [sent])


def watch_loss(recording: Recording, batch: BatchRef, target: Any, ignore: int | None, reduction: str) -> Watch:
    """`ignore` is None for a loss that is not on classes."""
    loss, error = yield
    if (
        error is not None
        or is_tracing()
        or not all(type(each) is torch.Tensor and is_plain(each) for each in (loss, target))
    ):
        return
    if ignore is None:
        count = target.numel()
    else:
        count = len(target) if target.is_floating_point() else (target != ignore).sum()
    _put(recording, batch, "loss", -1, [loss.detach().float().sum(), count], reduction == "mean")

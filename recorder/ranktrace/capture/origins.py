"""Tells which batch a tensor came from."""

from collections.abc import Iterable
from typing import Any

import torch

from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.containers import mapping_of
from ranktrace.tensors.snapshot import is_plain

_base_of = torch._C.TensorBase._base.__get__


def origin_of(recording: Recording, tensor: torch.Tensor) -> BatchRef | None:
    """The batch of a delivered tensor, of a copy or a cast of one, or of a view of either."""
    if (batch := recording.origins.get(tensor)) is not None:
        return batch
    with torch._C.DisableTorchFunction():  # a subclass or a mode would see the question
        batch = recording.origins.get(base := _base_of(tensor))
        if batch is not None and not batch.calls and recording.group_rank:
            _note_slice(batch, tensor, base)
        return batch


def _note_slice(batch: BatchRef, view: torch.Tensor, field: torch.Tensor) -> None:
    if (
        is_plain(field)
        and view.ndim == field.ndim
        and view.numel()
        and (parts := round(field.numel() / view.numel())) > 1
    ):
        batch.part = parts, view.storage_offset() == field.storage_offset()


def broadcast_into(recording: Recording, tensor: torch.Tensor) -> int:
    """The collective that last filled a tensor, or the one that it is a view or a copy of; -1 for none."""
    if recording.received.is_empty:
        return -1
    with torch._C.DisableTorchFunction():
        numbers = (recording.received.get(each) for each in (tensor, _base_of(tensor)))
        return max((number for number in numbers if number is not None), default=-1)


def first_origin(recording: Recording, tensors: Iterable[torch.Tensor]) -> BatchRef | None:
    return next(filter(None, (origin_of(recording, tensor) for tensor in tensors)), None)


def tensors_among(values: Any, depth: int = 0) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif depth < 2 and (mapping := mapping_of(value)) is not None:
            found += tensors_among(dict.values(mapping), depth + 1)
        elif depth < 2 and type(value) in (list, tuple):
            found += tensors_among(value[:8], depth + 1)
    return found

"""Tells which batch a tensor came from."""

from collections.abc import Iterable
from typing import Any

import torch

from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.containers import mapping_of

_base_of = torch._C.TensorBase._base.__get__


def origin_of(recording: Recording, tensor: torch.Tensor) -> BatchRef | None:
    """The batch of a delivered tensor, of a copy or a cast of one, or of a view of either."""
    if (batch := recording.origins.get(tensor)) is not None:
        return batch
    with torch._C.DisableTorchFunction():  # a subclass or a mode would see the question
        return recording.origins.get(_base_of(tensor))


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

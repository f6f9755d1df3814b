"""Looks at a few gradients on sampled steps, to see where accumulation begins and whether the job rescales them."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ranktrace.encode.losses import GradientPair
from ranktrace.runtime.recording import Recording
from ranktrace.tensors.snapshot import Snapshot, is_plain, take

FIRST_STEPS, LATER_INTERVAL = 8, 128
MOST_BACKWARDS = 256  # of one step; a job whose optimizer is not torch's never seems to end its first
SAMPLED_VALUES = 64


class GradientWatch:
    def __init__(self) -> None:
        self._model: Callable[[], Any] = lambda: None
        self._steps = self._backwards = 0
        self._left: Snapshot | None = None  # by the last backward pass
        self._scale: Snapshot | None = None

    def note_model(self, module: Any) -> None:
        if self._model() is not module:
            self._model = weakref.ref(module)

    def begin_backward(self) -> bool:
        """Whether it is of a sampled step."""
        self._backwards, self._left = self._backwards + 1, None
        return (self._steps < FIRST_STEPS or self._steps % LATER_INTERVAL == 0) and self._backwards <= MOST_BACKWARDS

    def sample(self) -> Snapshot | None:
        """Of the last parameter that has a gradient. It has no rows if none has, and is None if that is sharded."""
        if (model := self._model()) is None:
            return None
        with torch._C.DisableTorchFunctionSubclass():
            for parameter in reversed(list(torch.nn.Module.parameters(model))):
                if parameter.is_leaf and (gradient := parameter.grad) is not None:
                    if not is_plain(gradient) or not gradient.is_contiguous():
                        return None
                    return take(gradient.detach().view(-1)[:SAMPLED_VALUES])
        return take(np.zeros(0))

    def end_backward(self, scale: Snapshot | None) -> None:
        self._left, self._scale = self.sample(), scale

    def before_use(self, recording: Recording) -> None:
        """The gradients are about to be clipped or applied."""
        left, self._left = self._left, None
        if left is not None and (now := self.sample()) is not None:
            recording.put(GradientPair(recording.step, left, now, self._scale))

    def end_step(self) -> None:
        if self._backwards:
            self._steps, self._backwards = self._steps + 1, 0

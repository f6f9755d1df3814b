"""Looks at a few gradients on sampled steps, to see where accumulation begins and whether the job rescales them."""

import heapq
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ranktrace.encode.gradients import GradientPair
from ranktrace.runtime.recording import Recording
from ranktrace.tensors.snapshot import Snapshot, is_plain, take

FIRST_STEPS, LATER_INTERVAL = 8, 128
MOST_BACKWARDS = 256  # of one step; a job whose optimizer is not torch's never seems to end its first
SAMPLED_GRADIENTS, MOST_ELEMENTS = 4, 2**22  # several, because one may be zero, as half of a new LoRA's are


class GradientWatch:
    def __init__(self) -> None:
        self._model: Callable[[], Any] = lambda: None
        self._steps = self._backwards = 0
        self._left: Snapshot | None = None  # by the last backward pass
        self._scale: Snapshot | None = None

    @property
    def model(self) -> Any:
        """The last that was called with gradients, while it lives."""
        return self._model()

    def note_model(self, module: Any) -> None:
        if self._model() is not module:
            self._model = weakref.ref(module)

    def begin_backward(self) -> bool:
        """Whether it is of a sampled step."""
        self._backwards, self._left = self._backwards + 1, None
        return (self._steps < FIRST_STEPS or self._steps % LATER_INTERVAL == 0) and self._backwards <= MOST_BACKWARDS

    def sample(self) -> Snapshot | None:
        """The peaks of the smallest gradients: no rows if there are none, and None if they are sharded."""
        if (model := self._model()) is None:
            return None
        with torch._C.DisableTorchFunctionSubclass():
            parameters = (each for each in torch.nn.Module.parameters(model) if each.is_leaf)
            gradients = [gradient for each in parameters if (gradient := each.grad) is not None]
            smallest = heapq.nsmallest(SAMPLED_GRADIENTS, gradients, torch.Tensor.numel)
            if not smallest:
                return take(np.zeros(0))
            fits = (each for each in smallest if is_plain(each) and 0 < each.numel() <= MOST_ELEMENTS)
            near = [each.detach().float() for each in fits if each.device == smallest[0].device]
            return take(torch.stack([each.abs().max() for each in near])) if near else None

    def end_backward(self, scale: Snapshot | None) -> None:
        self._left, self._scale = self.sample(), scale

    @property
    def is_waiting(self) -> bool:
        return self._left is not None

    def before_use(self, recording: Recording) -> None:
        """The gradients are about to be clipped or applied."""
        left, self._left = self._left, None
        if left is not None and (now := self.sample()) is not None:
            recording.put(GradientPair(recording.step, left, now, self._scale))

    def end_step(self) -> None:
        if self._backwards:
            self._steps, self._backwards = self._steps + 1, 0

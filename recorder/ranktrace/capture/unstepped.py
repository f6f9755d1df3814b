"""Looks at a few weights until an optimizer steps, since a job may move them in ways that no hook sees."""

from typing import Any

import torch

from ranktrace.encode.weights import WeightPair
from ranktrace.runtime.recording import Recording
from ranktrace.tensors.snapshot import Snapshot, is_plain, take

SAMPLED_WEIGHTS, SAMPLED_ELEMENTS = 4, 256


def _sample(model: Any) -> list[Snapshot]:
    with torch._C.DisableTorchFunctionSubclass():
        trained = [each for each in torch.nn.Module.parameters(model) if each.requires_grad][-SAMPLED_WEIGHTS:]
        # FSDP and ZeRO free the memory under a weight between its uses.
        whole = (
            each for each in trained if is_plain(each) and each.untyped_storage().nbytes() and each.is_contiguous()
        )
        return [take(each.detach().view(-1)[:SAMPLED_ELEMENTS]) for each in whole]


class WeightWatch:
    def __init__(self) -> None:
        self._backwards = 0
        self._first: list[Snapshot] = []

    def before_backward(self, recording: Recording, model: Any) -> None:
        self._backwards += 1
        if model is None or self._backwards & (self._backwards - 1):  # only at each power of two
            return
        if self._backwards == 1:
            self._first = _sample(model)
        elif self._first and len(now := _sample(model)) == len(self._first):
            recording.put(WeightPair(self._backwards, self._first, now, recording.has_optimizer))

"""Follows a batch's tensors to a device, to another type and into a buffer, so that a model call knows its batch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace.capture.origins import broadcast_into, origin_of
from ranktrace.runtime import guard, patching, state
from ranktrace.runtime.patching import replace, uncompiled, without_compiler
from ranktrace.tensors import ring

_COPIES = ("to", "cuda", "pin_memory", "contiguous", "clone", "float", "half", "bfloat16", "long", "int")


def install(torch: ModuleType) -> None:
    for name in _COPIES:
        replace(torch.Tensor, name, _wrap_copy)
    replace(torch.Tensor, "copy_", _wrap_copy_into)
    ring.on_loss = lambda: guard.mark_gap("device", "behind")


def _follow(source: Any, copy: Any) -> None:
    recording = state.recording
    # A weak reference to a parameter would keep `Module.to` from swapping it.
    if recording is None or not isinstance(source, torch.Tensor) or isinstance(copy, torch.nn.Parameter):
        return
    if (batch := origin_of(recording, source)) is None:
        recording.origins.forget(copy)
    else:
        recording.origins.set(copy, batch)
    if (number := broadcast_into(recording, source)) < 0:
        recording.received.forget(copy)
    else:
        recording.received.set(copy, number)


@uncompiled
def _note(source: Any, copy: Any) -> None:
    if not patching.is_compiling() and not state.thread.in_model and copy is not source:
        without_compiler(guard.attempt, _follow, source, copy)


def _wrap_copy(original: Callable[..., Any]) -> Callable[..., Any]:
    def copy(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _note(self, result)
        return result

    return copy


def _wrap_copy_into(original: Callable[..., Any]) -> Callable[..., Any]:
    def copy_into(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _note(args[0] if args else kwargs.get("other"), self)
        return result

    return copy_into

"""Watches outermost model calls, losses and optimizer steps: which batch was consumed, how, and in which step."""

import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace.capture.datasets import Whole, new_root
from ranktrace.capture.model_facts import model_number
from ranktrace.capture.passes import Captured, LoaderFacts, Pass
from ranktrace.capture.predictions import record_column, tensors_in
from ranktrace.capture.probes import is_probed, probe
from ranktrace.encode.code_keys import files_of
from ranktrace.runtime import patching, state
from ranktrace.runtime.patching import Watch, replace, uncompiled, watch, watched_call
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.runtime.sites import user_site
from ranktrace.runtime.writer import encoding
from ranktrace.tensors import snapshot
from ranktrace.tensors.columns import array_column
from ranktrace.tensors.containers import mapping_of
from ranktrace.tensors.snapshot import is_tracing

DIGESTED_CALLS = 4  # of one batch; a decoding loop makes hundreds
RECORDED_CALLS = 64
_CHOICES = ("_compiled_call_impl", "_call_impl")


def install(torch: ModuleType) -> None:
    replace(torch.nn.Module, "__call__", _wrap_call)
    for name in ("cross_entropy", "nll_loss"):
        watch(torch.nn.functional, name, _loss_computed)
    watch(torch.nn.functional, "embedding", _looked_up)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_optimizer_stepped)
    watch(torch.cuda.CUDAGraph, "capture_begin", _capture_begins)
    watch(torch.cuda.CUDAGraph, "capture_end", _capture_ends)


def _wrap_call(original: Callable[..., Any]) -> Callable[..., Any]:
    thread = state.thread
    # Where torch's function only chooses what to call next, a nested call takes its place on the stack. So a model
    # that calls itself goes as deep as it would unrecorded.
    only_chooses = getattr(original, "__code__", None) and original.__code__.co_names == _CHOICES

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if patching.is_compiling():
            return original(self, *args, **kwargs)
        if not thread.in_model and state.recording is not None:
            return watched_call(model_called, original, (self, *args), kwargs)
        if only_chooses and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return original(self, *args, **kwargs)

    return call


def _tensors(values: Any, depth: int = 0) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif depth < 2 and (mapping := mapping_of(value)) is not None:
            found += _tensors(dict.values(mapping), depth + 1)
        elif depth < 2 and type(value) in (list, tuple):
            found += _tensors(value[:8], depth + 1)
    return found


def _batch_of(recording: Recording, tensors: list[torch.Tensor]) -> BatchRef | None:
    for tensor in tensors:
        for candidate in (tensor, tensor._base):
            entry = recording.delivered.get(id(candidate))
            if entry is not None and candidate is not None and entry[0]() is candidate:
                return entry[1]
    return None


class _Loaderless:
    def __init__(self) -> None:
        self.model: int | None = None  # the first that was called
        self.passes: dict[bool, Pass] = {}  # with gradients, and without


def _deliver_arguments(recording: Recording, model: int, grad: bool, args: Any, kwargs: Any) -> None:
    """A loop with no loader is recorded at its model: each call's arguments are a batch."""
    loop = recording.notes(_Loaderless)
    if loop.model not in (None, model):
        return
    if grad not in loop.passes:
        loader = LoaderFacts(user_site(), -1 - grad, files=files_of())
        loop.passes[grad] = Pass(recording, loader, Whole(new_root("model inputs", None)), "model", True)
    loop.model = model
    loop.passes[grad].deliver(Captured({**dict(enumerate(args)), **kwargs}))


def model_called(recording: Recording, module: Any, /, *args: Any, **kwargs: Any) -> Watch:
    thread = state.thread
    if thread.in_model or thread.in_fetch or recording.is_worker or is_tracing():
        return
    model = model_number(recording, module)
    if model is None:
        return
    grad, tensors = torch.is_grad_enabled(), _tensors((*args, *kwargs.values()))
    if tensors and not recording.has_loader:
        _deliver_arguments(recording, model, grad, args, kwargs)
    matched = _batch_of(recording, tensors)
    batch = recording.consumed = matched or recording.latest
    digested = False
    if batch is not None and batch.calls < RECORDED_CALLS:
        batch.calls += 1
        place, call, training = (batch.pass_id, batch.batch), recording.number("call"), bool(module.training)
        is_joined = recording.open_joins > 0
        row = (call, time.time(), recording.step, model, grad, training, is_joined, *place, bool(matched))
        recording.put(("calls", row))
        if is_probed(batch.batch) and batch.calls == 1:
            probe(recording, batch, kwargs.get("input_ids", tensors[0] if tensors else None), "input")
            probe(recording, batch, kwargs.get("labels"), "model")
        learning = batch.owner.trains or (grad and (training or recording.library_phase is not None))
        recording.has_evaluated |= not learning
        digested = not learning and batch.calls <= DIGESTED_CALLS and thread.scoring is None
        if digested and not matched and tensors and tensors[0].ndim:
            record_column(recording, "input", place, call, array_column("", tensors[0]))
    del tensors
    thread.in_model = True
    output, error = yield
    thread.in_model = False
    if digested and error is None:
        for path, tensor in tensors_in(output, 2):
            record_column(recording, "output", place, call, array_column(path, tensor))


def _looked_up(recording: Recording, input: Any, weight: Any, *args: Any, **kwargs: Any) -> None:
    batch = recording.consumed
    if batch is not None and is_probed(batch.batch) and isinstance(weight, torch.Tensor) and not is_tracing():
        probe(recording, batch, input, "embedding", classes=int(weight.shape[0]))


def _loss_computed(recording: Recording, input: Any, target: Any, *args: Any, **kwargs: Any) -> None:
    batch = recording.consumed
    if batch is not None and is_probed(batch.batch) and isinstance(input, torch.Tensor) and not is_tracing():
        options = dict(zip(("weight", "size_average", "ignore_index", "reduce", "reduction"), args)) | kwargs
        ignore = int(options.get("ignore_index", -100))
        if ignore >= 0:
            recording.ignore_index = ignore
        classes, reduced = int(input.shape[min(1, input.ndim - 1)]), options.get("reduction") != "none"
        probe(recording, batch, target, "loss", ignore=ignore, reduced=reduced, classes=classes)


@uncompiled
def _optimizer_stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    if patching.is_compiling() or (recording := state.recording) is None:
        return
    # Several optimizers that step on one batch make one step.
    if recording.batch_since_step or id(optimizer) == recording.last_optimizer:
        recording.optimizer_steps += 1
        recording.batch_since_step, recording.last_optimizer = False, id(optimizer)
        if recording.consumed is not None:
            recording.consumed.owner.trains = True


def _capture_begins(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    with encoding:  # the writer may be about to query an event
        snapshot.capturing_graph = True
    if (yield).error is not None:
        snapshot.capturing_graph = False


def _capture_ends(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    yield
    snapshot.capturing_graph = False

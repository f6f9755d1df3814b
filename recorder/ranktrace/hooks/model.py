"""Watches outermost model calls, and what embeddings and losses are given: which batch was consumed, and how."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace.capture.calls import Call, Capture, record_call
from ranktrace.capture.gradients import GradientWatch
from ranktrace.capture.graph import is_in_backward
from ranktrace.capture.in_flight import InFlight, next_node_number
from ranktrace.capture.loaderless import deliver_arguments, is_own_batch
from ranktrace.capture.model_facts import model_number
from ranktrace.capture.numbers import evaluated_batch, watch_loss
from ranktrace.capture.origins import broadcast_into, first_origin, tensors_among
from ranktrace.capture.predictions import output_columns, record_column
from ranktrace.capture.probes import probe, write_if_beyond
from ranktrace.capture.terms import mark_position_outputs
from ranktrace.format.events import Slice
from ranktrace.runtime import patching, state
from ranktrace.runtime.patching import Watch, replace, watch, watched_call
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors import snapshot
from ranktrace.tensors.columns import array_column
from ranktrace.tensors.snapshot import is_tracing

DIGESTED_CALLS = 4  # of one batch; a decoding loop makes hundreds
_PROBED_ARGUMENTS = {"labels": "model", "position_ids": "positions", "attention_mask": "mask"}
_CHOICES = ("_compiled_call_impl", "_call_impl")


def install(torch: ModuleType) -> None:
    replace(torch.nn.Module, "__call__", _wrap_call)
    for name in ("cross_entropy", "nll_loss"):
        watch(torch.nn.functional, name, _loss_computed)
    for name in ("mse_loss", "l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"):
        watch(torch.nn.functional, name, _distance_computed)
    watch(torch.nn.functional, "embedding", _looked_up)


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


def _probe_arguments(recording: Recording, batch: BatchRef, tensors: list[torch.Tensor], given: dict[str, Any]) -> None:
    probe(recording, batch, given.get("input_ids", tensors[0] if tensors else None), "input")
    if batch.part is not None:
        recording.event(Slice(*batch.part))
    for name, given_to in _PROBED_ARGUMENTS.items():
        probe(recording, batch, given.get(name), given_to)


def model_called(recording: Recording, module: Any, /, *args: Any, **kwargs: Any) -> Watch:
    thread = state.thread
    # Activation checkpointing calls a model's parts again during the backward pass.
    if thread.in_model or thread.in_fetch or recording.is_worker or is_in_backward():
        return
    if is_tracing() and not snapshot.capturing_graph:
        return
    if vars(module).get("_is_replica"):  # `DataParallel` calls these in threads of its own, inside the call that counts
        thread.in_model = True
        yield
        thread.in_model = False
        return
    model = model_number(recording, module)
    if model is None:
        return
    grad, tensors = torch.is_grad_enabled(), tensors_among((*args, *kwargs.values()))
    call = Call(model, grad, bool(module.training))
    if snapshot.capturing_graph:
        recording.notes(Capture).add_call(call, tensors)
        batch, number = None, None
    else:
        matched = first_origin(recording, tensors)
        if tensors and is_own_batch(recording, call, matched):
            deliver_arguments(recording, model, grad, args, kwargs)
            matched = first_origin(recording, tensors)
        batch, number = record_call(recording, call, matched, broadcast_into(recording, tensors[0]) if tensors else -1)
    if batch is not None and number is not None:
        place = (batch.pass_id, batch.batch)
        if batch.is_probed and batch.calls == 1:
            _probe_arguments(recording, batch, tensors, kwargs)
        is_learning = batch.owner.trains or (grad and (call.training or recording.library_phase is not None))
        batch.is_evaluated = not is_learning
        if batch.is_evaluated:
            recording.last_evaluation = batch.pass_id
        digested = not is_learning and batch.calls <= DIGESTED_CALLS and thread.scoring is None
        if digested and not matched and tensors and tensors[0].ndim:
            record_column(recording, "input", place, number, array_column("", tensors[0]))
    del tensors
    thread.in_model, first_node = True, next_node_number()
    output, error = yield
    thread.in_model = False
    if batch is None or number is None or error is not None:
        return
    if grad:
        recording.notes(GradientWatch).note_model(module)
        recording.notes(InFlight).add(batch, first_node)
        mark_position_outputs(batch, output)
    if digested:
        for column in output_columns(output, batch.rows):
            record_column(recording, "output", place, number, column)


def _looked_up(recording: Recording, input: Any, weight: Any, *args: Any, **kwargs: Any) -> None:
    batch = recording.consumed
    if batch is not None and batch.is_probed and isinstance(weight, torch.Tensor) and not is_tracing():
        probe(recording, batch, input, "embedding", classes=int(weight.shape[0]))


def _distance_computed(recording: Recording, input: Any, target: Any, *args: Any, **kwargs: Any) -> Watch | None:
    batch = evaluated_batch(recording)
    return watch_loss(recording, batch, target, None, kwargs.get("reduction", "mean")) if batch else None


def _loss_computed(recording: Recording, input: Any, target: Any, *args: Any, **kwargs: Any) -> Watch | None:
    batch = recording.consumed
    if batch is None or not isinstance(input, torch.Tensor):
        return None
    if not (batch.is_probed or batch.is_evaluated or input.is_cuda) or is_tracing() or is_in_backward():
        return None
    classes = int(input.shape[min(1, input.ndim - 1)])
    if input.is_cuda and input.ndim and input.shape[0] == batch.rows:
        write_if_beyond(recording, batch, classes, 1)
    if not batch.is_probed and not batch.is_evaluated:
        return None
    options = dict(zip(("weight", "size_average", "ignore_index", "reduce", "reduction"), args)) | kwargs
    ignore, reduction = int(options.get("ignore_index", -100)), options.get("reduction", "mean")
    batch.is_scored |= batch.is_evaluated and batch.matched and reduction != "none"
    if batch.is_probed:
        if ignore >= 0:
            recording.ignore_index = ignore
        probe(recording, batch, target, "loss", ignore=ignore, reduced=reduction != "none", classes=classes)
    return watch_loss(recording, batch, target, ignore, reduction) if evaluated_batch(recording) else None

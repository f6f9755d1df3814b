"""Watches backward passes, gradient norms and optimizer steps."""

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace.capture.alignment import CTC_NODE, record_alignment
from ranktrace.capture.attention import record_attention
from ranktrace.capture.calls import Capture, batch_of_backward, loss_place, record_backward, record_step
from ranktrace.capture.contrast import record_contrast
from ranktrace.capture.gradients import GradientWatch
from ranktrace.capture.graph import is_in_backward, kind_of
from ranktrace.capture.in_flight import InFlight
from ranktrace.capture.probes import WRITE_SECONDS
from ranktrace.capture.terms import find_terms, watch_weights
from ranktrace.capture.unstepped import WeightWatch
from ranktrace.encode.losses import Loss
from ranktrace.encode.terms import UNREDUCED
from ranktrace.runtime import guard, patching, state
from ranktrace.runtime.patching import Watch, uncompiled, watch, without_compiler
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors import snapshot
from ranktrace.tensors.snapshot import is_plain, is_tracing, take


def install(torch: ModuleType) -> None:
    watch(torch.autograd, "backward", _backward)
    watch(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "scale", _scaled)
    for name in ("clip_grad_norm_", "get_total_norm"):
        if hasattr(torch.nn.utils, name):
            watch(torch.nn.utils, name, _norm_computed, torch.nn.utils.clip_grad)
    optimizers = sys.modules["torch.optim.optimizer"]
    watch(optimizers.Optimizer, "add_param_group", _optimizer_made)
    watch(optimizers.Optimizer, "load_state_dict", _optimizer_loaded)
    optimizers.register_optimizer_step_pre_hook(_optimizer_steps)
    optimizers.register_optimizer_step_post_hook(_optimizer_stepped)


class _Scaling:
    """The last loss that a `GradScaler` made, and its factor."""

    loss: Callable[[], Any] = staticmethod(lambda: None)
    factor: torch.Tensor | None = None


def _scaled(recording: Recording, scaler: Any, /, *args: Any, **kwargs: Any) -> Watch:
    loss, _ = yield
    if isinstance(loss, torch.Tensor) and (factor := getattr(scaler, "_scale", None)) is not None:
        scaling = recording.notes(_Scaling)
        scaling.loss, scaling.factor = weakref.ref(loss), factor


def _number_among(tensors: Any) -> torch.Tensor | None:
    tensor = tensors[0] if type(tensors) in (list, tuple) and len(tensors) == 1 else tensors
    return tensor if isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.numel() == 1 else None


def _settle_batch(recording: Recording, tensors: Any) -> None:
    first = tensors[0] if type(tensors) in (list, tuple) and tensors else tensors
    root = first.grad_fn if isinstance(first, torch.Tensor) else None
    if (batch := recording.notes(InFlight).settle(root, recording.learning)) is not None:
        recording.learning, batch.spent_at = batch, None


def _autograd_is_compiled() -> bool:
    """It would trace a hook into its graph."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def _read_graph(recording: Recording, batch: BatchRef, root: Any, loss: Loss) -> list[Any]:
    """Fills in the loss's terms, and returns the hooks that wait for their weights."""
    hooks = []
    for term, node, output in find_terms(root):
        loss.terms.append(term)
        if (loss.is_sampled or term.reduction == UNREDUCED) and not _autograd_is_compiled():
            hooks.append(watch_weights(term, node, output))
        if kind_of(node) == CTC_NODE:
            record_alignment(recording, batch, node)
        if batch.gathered:
            record_contrast(recording, batch, term, node)
    if batch.is_probed:
        record_attention(recording, batch, root)
    return hooks


def _loss_of(recording: Recording, batch: BatchRef, root: torch.Tensor, weighs: bool) -> tuple[Loss, list[Any]]:
    """With the hooks that wait for the weights of its terms."""
    loss = Loss("loss", recording.step, loss_place(recording), take(root), copies=batch.copies or {})
    loss.rows, loss.matched, loss.is_sampled = batch.rows, batch.matched, weighs or bool(batch.is_probed)
    if (scaling := recording.notes(_Scaling)).loss() is root:
        loss.scale = take(scaling.factor)
    if weighs:
        loss.earlier = recording.notes(GradientWatch).sample()
    return loss, [] if root.grad_fn is None else _read_graph(recording, batch, root.grad_fn, loss)


def _backward(recording: Recording, tensors: Any = None, *args: Any, **kwargs: Any) -> Watch:
    # A reentrant checkpoint runs a backward pass inside the job's, and a torch function mode makes the call again.
    thread = state.thread
    if is_in_backward() or thread.in_backward or thread.in_fetch or recording.is_worker:
        return
    gradients, loss, weighs = recording.notes(GradientWatch), None, False
    hooks: list[Any] = []
    with torch._C.DisableTorchFunctionSubclass():
        root = _number_among(tensors)
        if snapshot.capturing_graph:
            recording.notes(Capture).losses.append(None if root is None else root.detach())
        elif not is_tracing():
            _settle_batch(recording, tensors)
            if (batch := batch_of_backward(recording)) is not None:
                record_backward(recording)
                weighs = gradients.begin_backward()
                if not recording.last_optimizer:
                    recording.notes(WeightWatch).before_backward(recording, gradients.model)
                if root is not None:
                    loss, hooks = _loss_of(recording, batch, root, weighs)
    thread.in_backward = True
    _, error = yield
    thread.in_backward = False
    if error is not None:  # a peer may have died, and then the launcher is about to kill this rank
        recording.write_now(WRITE_SECONDS)
    for hook in hooks:
        hook.remove()
    if loss is not None:
        if weighs:
            gradients.end_backward(loss.scale)
        recording.put(loss, loss.measure())


def _norm_computed(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    if recording.learning is None or is_tracing():
        return
    recording.notes(GradientWatch).before_use(recording)
    norm, _ = yield
    if (norm := _number_among(norm)) is not None:
        kind = "norm" if recording.notes(_Scaling).factor is None else "scaled-norm"
        recording.put(Loss(kind, recording.step, loss_place(recording), take(norm)))


def _optimizer_made(recording: Recording, *args: Any, **kwargs: Any) -> None:
    recording.has_optimizer = recording.has_new_optimizer = True


def _optimizer_loaded(recording: Recording, optimizer: Any, /, *args: Any, **kwargs: Any) -> Watch:
    """Adam and its kin count their steps, and a resumed job's loss curve goes on from there."""
    if (yield).error is None and not recording.last_optimizer:
        counts: list[Any] = [own.get("step") for own in optimizer.state.values() if type(own) is dict]
        readable = (each for each in counts if type(each) is int or (type(each) is torch.Tensor and each.is_cpu))
        recording.optimizer_steps = max(map(int, readable), default=recording.optimizer_steps)


def _before_step(recording: Recording) -> None:
    if (gradients := recording.notes(GradientWatch)).is_waiting and not is_tracing():
        gradients.before_use(recording)


def _after_step(recording: Recording, optimizer: int) -> None:
    if snapshot.capturing_graph:
        recording.notes(Capture).optimizers.append(optimizer)
    else:
        record_step(recording, optimizer)
        recording.notes(GradientWatch).end_step()
        recording.notes(InFlight).clear()


@uncompiled
def _optimizer_steps(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not patching.is_compiling() and state.recording is not None:
        without_compiler(guard.attempt, _before_step, state.recording)


@uncompiled
def _optimizer_stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not patching.is_compiling() and state.recording is not None:
        without_compiler(guard.attempt, _after_step, state.recording, id(optimizer))

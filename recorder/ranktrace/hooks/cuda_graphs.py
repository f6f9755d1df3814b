"""A CUDA graph's replay runs no Python, so it is recorded as what the job did while the graph was captured."""

from types import ModuleType
from typing import Any

from ranktrace.capture.calls import Capture, loss_place, record_backward, record_call, record_step
from ranktrace.capture.origins import first_origin
from ranktrace.encode.losses import Loss
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.tensors import snapshot


def install(torch: ModuleType) -> None:
    watch(torch.cuda.CUDAGraph, "capture_begin", _capture_begins)
    watch(torch.cuda.CUDAGraph, "capture_end", _capture_ends)
    if hasattr(torch.cuda.CUDAGraph, "capture_end_pre"):  # a capture that fails may reach only this half of its end
        watch(torch.cuda.CUDAGraph, "capture_end_pre", _capture_ends)
    watch(torch.cuda.CUDAGraph, "replay", _replayed)


def _capture_begins(recording: Recording, graph: Any, /, *args: Any, **kwargs: Any) -> Watch:
    recording.objects.forget(graph)
    snapshot.capturing_graph = True
    if (yield).error is not None:
        snapshot.capturing_graph = False


def _capture_ends(recording: Recording, graph: Any, /, *args: Any, **kwargs: Any) -> Watch:
    yield
    snapshot.capturing_graph = False
    if (capture := recording.take_notes(Capture)) is not None:
        recording.objects.set(graph, capture)


def _replayed(recording: Recording, graph: Any, /, *args: Any, **kwargs: Any) -> Watch:
    capture = recording.objects.get(graph)
    if capture is None or state.thread.in_model or snapshot.is_tracing():
        return
    for call, buffers in capture.calls:
        alive = (tensor for buffer in buffers if (tensor := buffer()) is not None)
        record_call(recording, call, first_origin(recording, alive))
    if (yield).error is not None or (batch := recording.learning) is None:
        return
    for value in capture.losses:
        record_backward(recording)
        if value is not None:
            loss = Loss("loss", recording.step, loss_place(recording), snapshot.take(value), rows=batch.rows)
            loss.copies = batch.copies or {}
            recording.put(loss, loss.measure())
    for optimizer in capture.optimizers:
        record_step(recording, optimizer)

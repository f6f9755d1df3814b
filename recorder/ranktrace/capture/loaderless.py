"""Records the batches of a loop that has no torch loader, as its model is given them."""

from typing import Any

import torch

from ranktrace.capture.batches import Captured
from ranktrace.capture.calls import Call
from ranktrace.capture.datasets import Whole, new_root
from ranktrace.capture.holders import fields_beside
from ranktrace.capture.model_facts import Vocabularies
from ranktrace.capture.passes import LoaderFacts, Pass
from ranktrace.encode.code_keys import files_of
from ranktrace.encode.records import Fetched
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.runtime.sites import user_site


class _Loaderless:
    def __init__(self) -> None:
        self.model: int | None = None  # the first that was called
        self.passes: dict[bool, Pass] = {}  # with gradients, and without


def _is_over(current: Pass) -> bool:
    return current.has_ended or current.iterator() is None


def is_own_batch(recording: Recording, call: Call, matched: BatchRef | None) -> bool:
    """Whether the job made a call's input itself. Beside a loader, that loader must be seen only to evaluate."""
    latest = recording.latest
    if not recording.has_loader:
        return True
    if latest is None or not isinstance(latest.owner, Pass):
        return False
    if matched is not None:
        return isinstance(matched.owner, Pass) and matched.owner.about.source == "model"
    if latest.owner.about.source == "model":
        return True
    if recording.library_step is not None:  # a trainer reads its own loader, and may generate before it learns
        return False
    if not (call.grad and call.training and latest.calls) or latest.owner.has_gradients or latest.owner.trains:
        return False
    return latest.is_scored or _is_over(latest.owner) or True in recording.notes(_Loaderless).passes


def deliver_arguments(recording: Recording, model: int, grad: bool, args: Any, kwargs: Any) -> None:
    """A loop with no loader is recorded at its model: each call's arguments are a batch."""
    loop = recording.notes(_Loaderless)
    if loop.model not in (None, model):
        return
    if grad not in loop.passes:
        loader = LoaderFacts(user_site(), -1 - grad, files=files_of())
        loop.passes[grad] = Pass(recording, loader, Whole(new_root("model inputs", None)), "model", True)
    loop.model = model
    batch = {**dict(enumerate(args)), **kwargs}
    tokens, is_flat = next(iter(batch.values())), False
    if type(tokens) is torch.Tensor and tokens.dtype in (torch.int64, torch.int32):
        is_flat = tokens.ndim == 1 and model in recording.notes(Vocabularies)
        beside = fields_beside(tokens).items() if is_flat or tokens.ndim == 2 else ()
        batch |= {key: own for key, own in beside if key not in batch and not any(own is it for it in batch.values())}
    loop.passes[grad].deliver(Captured(batch, fetched=Fetched(is_flat=True) if is_flat else None))

"""Finds the terms of a loss in its graph, and copies their values by position or by row.

The log-probabilities are already there, so this picks one value a position and never passes over the logits.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from ranktrace.capture.alignment import CTC_NODE
from ranktrace.capture.graph import HiddenError, kind_of, saved, walk
from ranktrace.capture.origins import tensors_among
from ranktrace.encode.terms import UNREDUCED, Term
from ranktrace.runtime import guard, patching
from ranktrace.runtime.recording import BatchRef
from ranktrace.tensors.snapshot import is_plain, take

MOST_NODES = 512  # between a loss and its terms
MOST_POSITIONS = 2**20  # that are copied for one backward pass
MOST_ELEMENTS = 2**18  # of an element-wise loss, which has to be computed again
_MARK = "ranktrace"
# No loss is computed before one of these, so the search ends at them.
_LAYER = re.compile(r"(Addmm|Mm|Bmm|Mv|Linear|Convolution|Embedding|AccumulateGrad|\w*(Norm|Softmax|Attention))\w*")
_aten = torch.ops.aten


def _by_row(values: torch.Tensor, reduction: int) -> Term:
    rows = values.reshape(len(values), -1)
    return Term(take(rows.sum(1, dtype=torch.float32)), reduction, row_size=rows.shape[1])


def _negative_log_likelihood(node: Any) -> Term | None:
    scores, targets = saved(node, "self"), saved(node, "target")
    if not targets.ndim or not scores.numel() or targets.dtype is not torch.int64:
        return None
    ignore = node._saved_ignore_index
    ignore -= 2**64 * (ignore >= 2**63)  # it comes back unsigned
    if targets.ndim == 1 and scores.is_contiguous():
        losses = torch._C._nn.nll_loss(scores, targets, None, UNREDUCED, ignore)
    else:  # `nll_loss` would copy these scores whole
        losses = -scores.gather(1, targets.clamp(0, scores.shape[1] - 1).unsqueeze(1)).squeeze(1)
        if targets.ndim == 3 and targets.shape[1] > 1:  # pixels
            return _by_row(losses.masked_fill(targets == ignore, 0), node._saved_reduction)
        losses, targets = losses.reshape(-1), targets.reshape(-1)
    return Term(take(losses), node._saved_reduction, take(targets), ignore)


def _picked(node: Any) -> Term | None:
    """A loss that is written by hand picks each target's log-probability with `gather`."""
    scores, index = saved(node, "self"), saved(node, "index")
    if node._saved_dim % 2**64 not in (2**64 - 1, index.ndim - 1) or index.shape[-1:] != (1,):
        return None
    values = scores.gather(-1, index).reshape(-1)
    return Term(take(values), UNREDUCED, take(index.reshape(-1)), is_presumed=True)


def _element_wise(loss: Callable[..., torch.Tensor], *options: str) -> Callable[[Any], Term | None]:
    def read(node: Any) -> Term | None:
        outputs, targets = saved(node, "self"), saved(node, "target")
        if not outputs.ndim or not 0 < outputs.numel() <= MOST_ELEMENTS or node._saved_reduction == UNREDUCED:
            return None
        given = {name: saved(node, name) if "weight" in name else getattr(node, f"_saved_{name}") for name in options}
        return _by_row(loss(outputs, targets, reduction=UNREDUCED, **given), node._saved_reduction)

    return read


def _distance(node: Any) -> Term | None:
    """`(output - target).abs()` or `** 2`, as `l1_loss` and jobs write them."""
    if kind_of(node.next_functions[0][0]) != "SubBackward0":
        return None
    difference = saved(node, "self")
    if not difference.ndim or not 0 < difference.numel() <= MOST_ELEMENTS:
        return None
    term = _by_row(difference.abs() ** getattr(node, "_saved_exponent", 1), UNREDUCED)
    term.is_presumed = True
    return term


def _aligned(node: Any) -> Term:
    """CTC keeps each row's loss. It is reduced by later nodes."""
    return Term(take(saved(node, "result0")), UNREDUCED, row_size=1)


_READERS: dict[str, Callable[[Any], Term | None]] = {
    "NllLossBackward0": _negative_log_likelihood,
    "NllLoss2DBackward0": _negative_log_likelihood,
    CTC_NODE: _aligned,
    "GatherBackward0": _picked,
    "MseLossBackward0": _element_wise(_aten.mse_loss),
    "SmoothL1LossBackward0": _element_wise(_aten.smooth_l1_loss, "beta"),
    "HuberLossBackward0": _element_wise(_aten.huber_loss, "delta"),
    "BinaryCrossEntropyBackward0": _element_wise(_aten.binary_cross_entropy, "weight"),
    "BinaryCrossEntropyWithLogitsBackward0": _element_wise(
        _aten.binary_cross_entropy_with_logits, "weight", "pos_weight"
    ),
    "AbsBackward0": _distance,
    "PowBackward0": _distance,
}


def mark_position_outputs(batch: BatchRef, output: Any) -> None:
    """A model with a fused head may return one value a position. The mark lives and dies with the graph."""
    for tensor in [output] if type(output) is torch.Tensor else tensors_among([output])[:8]:
        if type(tensor) is not torch.Tensor or tensor.ndim != 2 or tensor.grad_fn is None or not is_plain(tensor):
            continue
        rows, width = tensor.shape
        shapes = (value.shape for value in (batch.copies or {}).values() if "int" in value.dtype)
        if rows * width <= MOST_POSITIONS and any(shape in ((rows, width), (rows, width + 1)) for shape in shapes):
            term = Term(take(tensor.detach().reshape(-1)), UNREDUCED, is_presumed=True, shape=(rows, width))
            tensor.grad_fn.metadata[_MARK] = (term, tensor.output_nr)
            return


@functools.cache
def _ends_search(kind: str) -> bool:
    return kind in _READERS or bool(_LAYER.fullmatch(kind))


def _read(reader: Callable[[Any], Term | None], node: Any) -> Term | None:
    try:
        if not torch._C._is_any_autocast_enabled():
            return reader(node)
        with torch._C._DisableAutocast():
            return reader(node)
    except HiddenError:
        return None


def find_terms(root: Any) -> list[tuple[Term, Any, int]]:
    """Each with its node and which output of that it is, in the order in which they were computed."""
    found, positions = [], 0
    for node in walk(root, MOST_NODES, lambda node: _ends_search(kind_of(node))):
        term, output = None, 0
        if reader := _READERS.get(kind_of(node)):
            term = _read(reader, node)
        if term is None and (mark := node.metadata.pop(_MARK, None)):
            term, output = mark
        if term is not None and all(each.has_array for each in term.snapshots()):
            found.append((term, node, output))
            if (positions := positions + term.values.shape[0]) > MOST_POSITIONS:
                return []
    return sorted(found, key=lambda entry: entry[1]._sequence_nr()) if len(found) > 1 else found


def watch_weights(term: Term, node: Any, output: int) -> Any:
    """The gradient that reaches a term is the weight that the loss gives it. Returns the hook's handle."""

    if kind_of(node).startswith("NllLoss"):
        with contextlib.suppress(HiddenError):
            term.has_class_weights = saved(node, "weight") is not None

    def keep(gradient: torch.Tensor | None) -> None:
        if gradient is not None and is_plain(gradient):
            with torch._C.DisableTorchFunctionSubclass():
                flat = gradient.detach().reshape(-1)
                is_by_row = term.row_size is not None and gradient.ndim
                term.weights = take(flat.view(len(gradient), -1).mean(1) if is_by_row else flat)

    def arrived(gradients: tuple[torch.Tensor | None, ...]) -> None:
        patching.without_compiler(guard.attempt, keep, gradients[output])

    return node.register_prehook(patching.uncompiled(arrived))

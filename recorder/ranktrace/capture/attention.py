"""Reads from a loss's graph whether each token of a pack attended to the token before it."""

import contextlib
from typing import Any

import numpy as np

from ranktrace.capture.graph import HiddenError, kind_of, saved, walk
from ranktrace.encode.attention import Neighbours
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.field_names import INTEGERS, role_by_name
from ranktrace.tensors.snapshot import Snapshot, take

MOST_NODES = 2048  # between a loss and the last attention layer
SHUT = -1e4  # the mildest value with which a mask shuts attention


def _sees_previous(node: Any, shape: tuple[int, ...]) -> Snapshot | None:
    """One value for each token but a row's first; None if the node is no attention over rows of this shape."""
    kind = kind_of(node)
    is_fused = kind.startswith("ScaledDotProduct")
    if not is_fused and kind not in ("SoftmaxBackward0", "SafeSoftmaxBackward0"):
        return None
    output = tuple(node._input_metadata[0].shape)  # rows, heads, queries, and channels or keys
    if len(output) != 4 or (output[0], output[2]) != shape:
        return None
    if is_fused:
        name = next((name for name in ("attn_mask", "attn_bias") if hasattr(type(node), f"_saved_{name}")), None)
        scores, least = saved(node, name) if name else None, SHUT
        if scores is None:
            return take(np.ones((1, shape[1] - 1), bool)) if node._saved_is_causal or _is_square(node) else None
    else:
        scores, least = saved(node, "result"), 0
    if scores.ndim != 4 or scores.shape[2:] != (shape[1], shape[1]):
        return None
    return take((scores.diagonal(-1, 2, 3) > least).any(1).reshape(-1))


def _is_square(node: Any) -> bool:
    """Attention to an encoder or to an image has other keys than queries."""
    return bool(saved(node, "key").shape[2] == saved(node, "query").shape[2])


def record_attention(recording: Recording, batch: BatchRef, root: Any) -> None:
    copies = {role_by_name(path): value for path, value in (batch.copies or {}).items() if len(value.shape) == 2}
    # Not segment ids: BERT's part the two sentences of one sample.
    positions = copies.get("positions")
    if positions is None or positions.dtype not in INTEGERS or positions.shape[1] < 3:
        return
    with contextlib.suppress(HiddenError):
        for node in walk(root, MOST_NODES):
            if (sees := _sees_previous(node, positions.shape)) is not None:
                mask = copies["mask"] if "mask" in copies and copies["mask"].shape == positions.shape else None
                if sees.has_array:
                    job = Neighbours((batch.pass_id, batch.batch), sees, positions, mask, sees.size)
                    recording.put(job, job.size)
                return

"""Keeps the lengths that a CTC loss was given, where some row may have too few frames for its targets."""

import contextlib
from typing import Any

from ranktrace.capture.graph import HiddenError, saved
from ranktrace.encode.alignment import Alignment
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.snapshot import take

CTC_NODE = "CtcLossBackward0"


def record_alignment(recording: Recording, batch: BatchRef, node: Any) -> None:
    frames, lengths = node._saved_input_lengths, node._saved_target_lengths
    # Even a target that is one token over and over fits in twice its length.
    if all(own >= 2 * length - 1 for own, length in zip(frames, lengths)):
        return
    with contextlib.suppress(HiddenError):
        targets = take(saved(node, "targets"))
        if targets.has_array:
            job = Alignment((batch.pass_id, batch.batch), frames, lengths, targets, targets.size)
            recording.put(job, job.size)

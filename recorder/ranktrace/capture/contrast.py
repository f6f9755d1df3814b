"""Keeps a few columns of the embeddings that a rank sends, and of those among which its loss then chooses."""

import contextlib
from typing import Any

import torch

from ranktrace.capture.graph import HiddenError, kind_of, saved, walk
from ranktrace.encode.contrast import Choice
from ranktrace.encode.terms import Term
from ranktrace.runtime.recording import BatchRef, Recording
from ranktrace.tensors.snapshot import is_plain, take

COLUMNS = 32  # enough to tell embeddings apart
MOST_GATHERS = 8  # of one batch
MOST_NODES = 16  # between a loss and the product of the embeddings
MOST_PAIRS = 2**24  # of a candidate and a row, which the writer compares


def keep_sent(recording: Recording, sent: torch.Tensor) -> None:
    batch = recording.learning
    if batch is None or not batch.is_probed or batch.copies is None or len(batch.gathered) >= MOST_GATHERS:
        return
    if is_plain(sent) and sent.ndim == 2 and sent.is_floating_point() and sent.shape[1] > 1:
        batch.gathered += (take(sent.detach()[:, :COLUMNS]),)


def record_contrast(recording: Recording, batch: BatchRef, term: Term, node: Any) -> None:
    product = next((each for each in walk(node, MOST_NODES) if kind_of(each) == "MmBackward0"), None)
    if product is None or term.targets is None or term.ignore is None:
        return
    with contextlib.suppress(HiddenError):
        shape, candidates = saved(node, "self").shape, saved(product, "mat2")
        if candidates is None or shape != tuple(product._input_metadata[0].shape):
            return
        sent = [each for each in batch.gathered if each.has_array and each.shape[1] == min(COLUMNS, len(candidates))]
        if sent and shape[1] * max(shape[0], sum(each.shape[0] for each in sent)) <= MOST_PAIRS:
            kept = take(candidates[:COLUMNS].T)
            if kept.has_array:
                job = Choice((batch.pass_id, batch.batch), term.targets, term.values, kept, sent, kept.size)
                recording.put(job, job.size)

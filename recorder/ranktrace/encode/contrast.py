"""Finds a rank's own embeddings among those that were gathered, and sees whether its targets point at them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.format.events import Contrast
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot

SAME_DIRECTION = 1 - 1e-4  # a job may normalise after the gather, and in bfloat16
NO_CHANCE = 1e3  # a loss that only a mask gives


def _directions(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def encode_contrasts(jobs: list["Choice"]) -> Iterator[Output]:
    for job in jobs:
        candidates, targets = job.candidates.array(), job.targets.array()
        if not 0 <= targets.min() <= targets.max() < len(candidates):
            continue
        with np.errstate(all="ignore"):
            sent = _directions(np.concatenate([each.array() for each in job.sent]))
            # Not a matrix product, which would wake the threads of numpy's BLAS in the middle of a step.
            is_own = (np.einsum("ck,sk->cs", _directions(candidates), sent) >= SAME_DIRECTION).any(1)
        _, kinds, copies = np.unique(candidates, axis=0, return_inverse=True, return_counts=True)
        marks = ~is_own[targets], job.losses.array() >= NO_CHANCE, copies[kinds.ravel()[targets]] > 1
        foreign, masked, twinned = (np.flatnonzero(each).tolist() for each in marks)
        if own := int(is_own.sum()):
            yield event_row(Contrast(*job.place, len(targets), len(candidates), own, foreign, masked, twinned))


@dataclass
class Choice:
    place: tuple[int, int]
    targets: Snapshot
    losses: Snapshot
    candidates: Snapshot
    sent: list[Snapshot]
    size: int
    encoder = staticmethod(encode_contrasts)

    def ready(self) -> bool:
        return all(each.ready() for each in (self.targets, self.losses, self.candidates, *self.sent))

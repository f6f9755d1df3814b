"""Compares some gradients as a backward pass left them with the same as the job went on to use them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.encode.losses import ROUNDING
from ranktrace.format.events import Gradients
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot


def encode_gradients(jobs: list["GradientPair"]) -> Iterator[Output]:
    for job in jobs:
        before, after = job.before.array(), job.after.array()
        if before.any() and np.isfinite(before).all() and before.shape == after.shape:
            factors = (1.0, job.scale.array().item()) if job.scale else (1.0,)
            is_untouched = any(np.allclose(after.astype(float) * factor, before, ROUNDING, 0) for factor in factors)
            yield event_row(Gradients(job.step, is_untouched))


@dataclass
class GradientPair:
    step: int
    before: Snapshot
    after: Snapshot
    scale: Snapshot | None
    size: int = 0
    encoder = staticmethod(encode_gradients)

    def ready(self) -> bool:
        return all(each is None or each.ready() for each in (self.before, self.after, self.scale))

"""Compares some weights as they were at the first backward pass with the same at a later one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.format.events import Unstepped
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot


def encode_weights(jobs: list["WeightPair"]) -> Iterator[Output]:
    for job in jobs:
        is_unchanged = all(map(_are_equal, job.first, job.now))
        # With no optimizer, a job may want only the gradients.
        if job.has_optimizer or not is_unchanged:
            yield event_row(Unstepped(job.backwards, is_unchanged))


def _are_equal(one: Snapshot, other: Snapshot) -> bool:
    return np.array_equal(one.array(), other.array())


@dataclass
class WeightPair:
    backwards: int
    first: list[Snapshot]
    now: list[Snapshot]
    has_optimizer: bool
    size: int = 0
    encoder = staticmethod(encode_weights)

    def ready(self) -> bool:
        return all(each.ready() for each in (*self.first, *self.now))

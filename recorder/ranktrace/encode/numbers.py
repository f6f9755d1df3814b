"""Turns an evaluation's losses, and what ranks send to merge them, into rows of `numbers`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.runtime.writer import Output
from ranktrace.tensors.snapshot import Snapshot


def encode_numbers(jobs: list["Numbers"]) -> Iterator[Output]:
    for job in jobs:
        values = np.concatenate([part.array().ravel().astype(np.float64) for part in job.parts])
        if job.is_mean:
            with np.errstate(all="ignore"):
                values[0] = values[0] * values[1] if values[1] else 0
        yield "numbers", (job.kind, *job.place, job.collective, values)


@dataclass
class Numbers:
    kind: str
    place: tuple[int, int]
    collective: int
    parts: list[Snapshot]
    is_mean: bool = False  # of a loss, whose second number is its count
    size: int = 0
    encoder = staticmethod(encode_numbers)

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

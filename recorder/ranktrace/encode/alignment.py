"""Counts the frames that each row of a CTC loss needs: one a token, and a blank between two equal tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ranktrace.format.events import Unaligned
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot


def _rows_of(job: "Alignment") -> list[np.ndarray]:
    """Targets come padded, or one after another."""
    targets = job.targets.array()
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(job.lengths))
    return [row[:length] for row, length in zip(rows, job.lengths)]


def encode_alignments(jobs: list["Alignment"]) -> Iterator[Output]:
    for job in jobs:
        needed = [len(row) + int(np.count_nonzero(row[1:] == row[:-1])) for row in _rows_of(job)]
        short = [(row, own, needed[row]) for row, own in enumerate(job.frames) if own < needed[row]]
        if short:
            yield event_row(Unaligned(*job.place, len(needed), short))


@dataclass
class Alignment:
    place: tuple[int, int]
    frames: Sequence[int]
    lengths: Sequence[int]
    targets: Snapshot
    size: int
    encoder = staticmethod(encode_alignments)

    def ready(self) -> bool:
        return self.targets.ready()

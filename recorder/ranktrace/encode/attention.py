"""Compares where attention was cut with where a batch says that its samples begin."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.format.events import Attention
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot


def _starts(job: "Neighbours") -> np.ndarray:
    """For each token but a row's first, whether a sample begins at it."""
    changes = np.diff(job.positions.array().astype(np.int64))
    # Padding stays at the position to which it drops, and a sample goes on from its first.
    is_start = (changes < 0) & np.pad(changes[:, 1:] > 0, ((0, 0), (0, 1)))
    if job.mask is not None:
        is_real = job.mask.array() != 0
        is_start &= is_real[:, 1:] & is_real[:, :-1]
    return is_start


def encode_attention(jobs: list["Neighbours"]) -> Iterator[Output]:
    for job in jobs:
        is_start = _starts(job)
        if not is_start.any():
            continue
        sees = np.broadcast_to(job.sees.array().reshape(-1, is_start.shape[1]), is_start.shape)
        is_crossed, is_cut = is_start & sees, np.pad(~sees, ((0, 0), (1, 1)))
        nearly = is_crossed & (is_cut[:, :-2] | is_cut[:, 2:])
        starts, crossed, near = (int(each.sum()) for each in (is_start, is_crossed, nearly))
        rows = np.flatnonzero(is_crossed.any(1)).tolist()
        yield event_row(Attention(*job.place, starts, crossed, near, rows, not sees.all()))


@dataclass
class Neighbours:
    place: tuple[int, int]
    sees: Snapshot  # whether each token attended to the one before it
    positions: Snapshot
    mask: Snapshot | None
    size: int
    encoder = staticmethod(encode_attention)

    def ready(self) -> bool:
        return all(each is None or each.ready() for each in (self.sees, self.positions, self.mask))

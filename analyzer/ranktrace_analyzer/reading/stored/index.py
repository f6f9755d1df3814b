"""Which steps and batches each piece is about, and so which pieces may hold the rows of some steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranktrace.format.events import Piece

_LARGEST = 2**62


def as_runs(pieces: np.ndarray) -> list[range]:
    """Of ascending numbers."""
    is_unbroken = not len(pieces) or pieces[-1] - pieces[0] < len(pieces)
    runs = [pieces] if is_unbroken else np.split(pieces, np.flatnonzero(np.diff(pieces) > 1) + 1)
    return [range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def _table(rows: Sequence[tuple[int, ...]], width: int) -> np.ndarray:
    return np.array([[min(number, _LARGEST) for number in row] for row in rows], np.int64).reshape(-1, width)


class Index(NamedTuple):
    starts: np.ndarray = np.zeros(0, np.int64)  # for each piece: where its events begin in their file
    steps: np.ndarray = np.zeros((0, 3), np.int64)  # a piece, and its least and greatest step
    batches: np.ndarray = np.zeros((0, 4), np.int64)  # a piece, a pass, and its least and greatest batch

    def followed_by(self, pieces: Sequence[Piece]) -> Index:
        numbered = list(enumerate(pieces, len(self.starts)))
        starts = _table([(piece.start,) for piece in pieces], 1).ravel()
        steps = _table([(at, *piece.steps) for at, piece in numbered if piece.steps], 3)
        batches = _table([(at, *own) for at, piece in numbered for own in piece.batches], 4)
        return Index(*map(np.concatenate, zip(self, (starts, steps, batches))))

    def head(self, count: int) -> Index:
        steps, batches = (own[own[:, 0] < count] for own in (self.steps, self.batches))
        return Index(self.starts[:count], steps, batches)

    def near(self, window: range) -> np.ndarray:
        stepped, least, greatest = self.steps.T
        is_named = (least < min(window.stop, _LARGEST)) & (greatest >= window.start)
        chosen = np.zeros(len(self.starts), bool)
        # Rows with neither a step nor a batch, as of a result, come after their step and before the next has ended.
        following = np.append(stepped[1:], len(chosen))
        for first, last in zip(stepped[is_named], following[is_named]):
            chosen[first : last + 1] = True
        # A batch's rows lie before its step if it was read ahead, and after it if a device held them.
        pieces, passes, firsts, lasts = self.batches.T
        is_inside = np.isin(pieces, stepped[is_named])
        ids, own = np.unique(passes, return_inverse=True)
        lowest, highest = np.full(len(ids), _LARGEST), np.full(len(ids), -1)
        np.minimum.at(lowest, own[is_inside], firsts[is_inside])
        np.maximum.at(highest, own[is_inside], lasts[is_inside])
        chosen[pieces[(firsts <= highest[own]) & (lasts >= lowest[own])]] = True
        return np.flatnonzero(chosen)

    def with_beginnings(self, chosen: np.ndarray, first_batches: int) -> np.ndarray:
        """And the pieces that hold the first batches of the passes that these are about."""
        pieces, passes, firsts, _ = self.batches.T
        is_beginning = np.isin(passes, passes[np.isin(pieces, chosen)]) & (firsts < first_batches)
        return np.union1d(chosen, pieces[is_beginning])

"""Picks the pieces that may hold the rows of some steps."""

import itertools
from collections import defaultdict

from ranktrace.format.events import Piece


def _runs(numbers: set[int]) -> list[range]:
    runs = []
    for _, group in itertools.groupby(enumerate(sorted(numbers)), lambda entry: entry[1] - entry[0]):
        run = [number for _, number in group]
        runs.append(range(run[0], run[-1] + 1))
    return runs


def pieces_near(index: list[Piece], steps: range, count: int) -> list[range]:
    """Of `count` pieces. The index describes them and then the journal; it is empty for a trace that has none."""
    if not index:
        return [range(count)]
    named = [
        at for at, piece in enumerate(index) if piece.steps and _overlap(piece.steps, (steps.start, steps.stop - 1))
    ]
    # A batch's rows do not all have a step. They lie earlier if it was read ahead, and later if a device held them.
    batches: dict[int, list[int]] = defaultdict(list)
    for at in named:
        for pass_id, first, last in index[at].batches:
            batches[pass_id] += first, last
    bounds = {pass_id: (min(own), max(own)) for pass_id, own in batches.items()}
    chosen = {
        at
        for at, piece in enumerate(index)
        if any(pass_id in bounds and _overlap((first, last), bounds[pass_id]) for pass_id, first, last in piece.batches)
    }
    # Rows with neither, as of a result, follow their step.
    for at in named:
        later = next((after for after in range(at + 1, len(index)) if index[after].steps), len(index))
        chosen.update(range(at, later + 1))
    return _runs({at for at in chosen if at < count})


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return one[0] <= other[1] and other[0] <= one[1]

"""The orders in which jobs put the ranks' rows together."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.reading.run import Run, derived

Pattern = Literal["dataset", "interleaved", "batch-interleaved", "rank-major", "sorted", "share", "other"]

_MERGES: tuple[Pattern, ...] = ("interleaved", "batch-interleaved", "rank-major", "sorted")


@derived
def _merged(run: Run, rows: Evaluated, pattern: Pattern) -> list[np.ndarray]:
    """With every row, without those of model-parallel peers, and without padding."""
    by = rows.turn if pattern == "interleaved" else {"batch-interleaved": rows.batch, "sorted": rows.key}.get(pattern)
    found = [np.arange(len(rows)) if by is None else np.argsort(by, kind="stable")]
    if len(rows) > rows.distinct:
        if len(leaders := one_rank_a_replica(run, rows.epoch)) < len(rows.shares):
            found.append(found[0][np.isin(rows.rank[found[0]], leaders)])
        is_padding = rows.is_padding[found[0]]
        found.append(found[0][~is_padding])
    return found


def own_share(rows: Evaluated, rank: int) -> np.ndarray:
    share = rows.shares.get(rank, range(0))
    return np.arange(share.start, share.stop)


def arrangements(run: Run, rows: Evaluated, rank: int, size: int) -> Iterator[tuple[Pattern, np.ndarray]]:
    """Each usual way to come by `size` rows on a rank, as entries of `rows`. The most innocent comes first."""
    if size == rows.distinct and rows.has_order:
        yield "dataset", rows.original
        # A shuffled Subset may as well be put back in the order of its root.
        if (np.diff(samples := rows.sample[rows.original]) < 0).any():
            yield "dataset", rows.original[np.argsort(samples, kind="stable")]
    if len(rows.shares) > 1:
        share = own_share(rows, rank)
        if len(share) != size:
            share = share[~rows.is_padding[share]]
        if len(share) == size:
            yield "share", share
    if size < rows.distinct and rows.has_order:
        yield "dataset", rows.original[:size]
    for pattern in _MERGES:
        for entries in _merged(run, rows, pattern):
            if len(entries) >= size:
                yield pattern, entries[:size]
    # One rank's rows may have overwritten all the others'.
    for other, share in reversed(rows.shares.items()):
        if other != rank and len(share) == size:
            yield "other", own_share(rows, other)

"""Which positions of a dataset were read. Neighbours form a stretch, and one task counts all reads of a stretch."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.samples.repeats import distinct_and_repeated, is_among, keys_by_partition
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.pieces import Pieces

BINS = 96

_POSITION = pl.col("position")


class Covered(NamedTuple):
    """Of the positions below some length, unless it says otherwise."""

    distinct: int  # within that length or not
    again: np.ndarray  # those that were read more than once, likewise
    read: np.ndarray  # how many, in each bin
    stretches: np.ndarray  # those that were read at all
    counts: np.ndarray  # how many positions of each


def bin_edges(length: int) -> np.ndarray:
    bins = min(BINS, length)
    return np.array([length * number // max(bins, 1) for number in range(bins + 1)])


def covered(rows: Pieces, length: int) -> Covered:
    edges, width = bin_edges(length), sizes.STRETCH

    def count(frame: pl.DataFrame) -> Covered:
        seen, again = distinct_and_repeated(frame["key"].to_numpy())
        bounds = seen.searchsorted(edges)
        stretches = seen[bounds[0] : bounds[-1]] // width
        starts = np.flatnonzero(np.diff(stretches, prepend=-1))
        return Covered(len(seen), again, np.diff(bounds), stretches[starts], np.diff(starts, append=len(stretches)))

    distinct, again, read, stretches, counts = zip(
        *keys_by_partition(rows, _POSITION, pl.col("key") // width).map(count)
    )
    return Covered(
        sum(distinct),
        np.sort(np.concatenate(again)),
        np.sum(read, 0),
        np.concatenate(stretches),
        np.concatenate(counts),
    )


def first_unread(rows: Pieces, cover: Covered, below: int, most: int) -> np.ndarray:
    """The first positions that were not read, ascending."""
    width = sizes.STRETCH
    # Each stretch that is not full lacks a position, so those that are wanted lie among the first so many.
    lacking = np.full(min(-(-below // width), len(cover.stretches) + most), width)
    is_early = cover.stretches < len(lacking)
    lacking[cover.stretches[is_early]] -= cover.counts[is_early]
    wanted = np.flatnonzero((lacking > 0) & (np.cumsum(lacking) - lacking < most))
    is_near = is_among(_POSITION // width, wanted)
    seen = rows.collect(lambda frame: frame.filter(is_near).unique(), "position")["position"].to_numpy()
    positions = (wanted[:, None] * width + np.arange(width)).ravel()
    return positions[(positions < below) & ~np.isin(positions, seen)][:most]

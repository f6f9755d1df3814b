"""Joins two sequences of samples by id, with sorts and counts over plain arrays."""

import functools
from dataclasses import dataclass

import numpy as np


def dense(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Both as small numbers that keep their order and equality, and a bound on those."""
    most = int(max(a.max(initial=0), b.max(initial=0)))
    if min(a.min(initial=0), b.min(initial=0)) >= 0 and most <= 2 * (len(a) + len(b)):
        return a.astype(np.int32, copy=False), b.astype(np.int32, copy=False), most + 1
    both = np.concatenate([a, b])
    order = np.argsort(both)
    both.sort()
    numbers = np.zeros(len(both), np.int32)
    numbers[order[1:]] = np.cumsum(both[1:] != both[:-1], dtype=np.int32)
    return numbers[: len(a)], numbers[len(a) :], int(numbers.max()) + 1


def sorted_pairs(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """Two small numbers in each word. Sorting words is several times quicker than finding an order."""
    words = major.astype(np.int64)
    words <<= 32
    words |= minor
    words.sort()
    return words


def first_mismatch(a: np.ndarray, b: np.ndarray) -> int | None:
    """Where they first differ, or where the shorter ends."""
    size = min(len(a), len(b))
    unequal = a[:size] != b[:size]
    return int(unequal.argmax()) if unequal.any() else None if len(a) == len(b) else size


@dataclass(eq=False)
class Join:
    """Two sequences whose `keys` are equal where they hold one sample."""

    keys: tuple[np.ndarray, np.ndarray]
    samples: np.ndarray  # by key: the root index, or -1

    @classmethod
    def of(cls, ids: list[np.ndarray], samples: list[np.ndarray | None]) -> Join:
        a, b, size = dense(*ids)
        named = np.full(size, -1, np.int64)
        for keys, own in ((b, samples[1]), (a, samples[0])):
            if own is not None:
                named[keys] = own
        return cls((a, b), named)

    @functools.cached_property
    def counts(self) -> tuple[np.ndarray, ...]:
        """For each side, by key."""
        return tuple(np.bincount(keys, minlength=len(self.samples)).astype(np.int32) for keys in self.keys)

    def size(self, side: int) -> int:
        """How many distinct samples a side holds."""
        return int(np.count_nonzero(self.counts[side]))

    def only_in(self, side: int) -> np.ndarray:
        return np.flatnonzero((self.counts[side] > 0) & (self.counts[1 - side] == 0))

    def more_often_in(self, side: int) -> np.ndarray:
        """The keys that both hold, and this side more often."""
        return np.flatnonzero((self.counts[side] > self.counts[1 - side]) & (self.counts[1 - side] > 0))

    @functools.cached_property
    def pairs(self) -> tuple[np.ndarray, ...]:
        """Places on each side that go together: a sample's nth visit with its nth. In the order of the keys."""
        shared, found = np.minimum(*self.counts), []
        for keys, counts in zip(self.keys, self.counts):
            places = sorted_pairs(keys, np.arange(len(keys), dtype=np.int32)).astype(np.int32)
            if (counts > shared).any():
                ends = np.cumsum(counts, dtype=np.int32) - counts + shared
                places = places[np.arange(len(keys), dtype=np.int32) < np.repeat(ends, counts)]
            found.append(places)
        return tuple(found)

    def distinct(self, keys: np.ndarray) -> np.ndarray:
        """The root index of each distinct key among these."""
        return self.samples[np.flatnonzero(np.bincount(keys))]

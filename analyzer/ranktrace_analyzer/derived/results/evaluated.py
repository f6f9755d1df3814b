"""The rows that an evaluation computed, and which of them are one sample."""

import functools
from dataclasses import dataclass

import numpy as np

from ranktrace.format.tables import REMOVED
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.samples.deliveries import PART_SHIFT, deliveries
from ranktrace_analyzer.derived.samples.identity import BY_INDEX, across_ranks
from ranktrace_analyzer.reading.run import Run, derived


@dataclass(eq=False)
class Evaluated:
    """One entry a delivery, sorted by rank, batch and row."""

    epoch: Epoch
    rank: np.ndarray
    batch: np.ndarray
    position: np.ndarray
    sample: np.ndarray
    key: np.ndarray  # equal for the copies of one sample, and numbered from 0 in dataset order
    has_order: bool  # a stream, or a dataset a rank, has no order that a result could break
    collator_reorders: bool

    def __len__(self) -> int:
        return len(self.key)

    @functools.cached_property
    def copies(self) -> np.ndarray:
        """By key: how often the sample was delivered."""
        return np.bincount(self.key)

    @property
    def distinct(self) -> int:
        return len(self.copies)

    @functools.cached_property
    def shares(self) -> dict[int, range]:
        """The entries of each rank."""
        edges = [0, *(np.flatnonzero(np.diff(self.rank)) + 1).tolist(), len(self)]
        return {int(self.rank[start]): range(start, end) for start, end in zip(edges, edges[1:])}

    @functools.cached_property
    def turn(self) -> np.ndarray:
        """Each entry's place among those of its rank."""
        return np.concatenate([np.arange(len(share)) for share in self.shares.values()])

    @functools.cached_property
    def original(self) -> np.ndarray:
        """By key: the entry that was delivered first. The other copies are padding."""
        found = np.empty(self.distinct, np.int64)
        found[self.key] = np.arange(len(self))
        again = np.flatnonzero(self.copies[self.key] > 1)
        again = again[np.lexsort((self.rank[again], self.batch[again]))][::-1]
        found[self.key[again]] = again
        return found

    @functools.cached_property
    def is_padding(self) -> np.ndarray:
        return self.original[self.key] != np.arange(len(self))

    @functools.cached_property
    def ascending(self) -> bool:
        """Whether each rank was given its samples in dataset order."""
        key, rank = self.key[~self.is_padding], self.rank[~self.is_padding]
        return bool(((np.diff(key) > 0) | (np.diff(rank) != 0)).all())

    def samples_of(self, keys: np.ndarray) -> np.ndarray:
        return self.sample[self.original[keys]]


def _dense(numbers: np.ndarray) -> np.ndarray:
    """Renumbered from 0 with no gaps, in the same order."""
    if numbers.min() < 0 or numbers.max() > 8 * len(numbers):
        return np.unique(numbers, return_inverse=True)[1]
    present = np.bincount(numbers) > 0
    return numbers if present.all() else (np.cumsum(present) - 1)[numbers]


def _stream_keys(rank: np.ndarray, batch: np.ndarray, content: np.ndarray) -> np.ndarray:
    """Equal rows may be natural duplicates. Only a rank that repeats another, or a tail that wraps around, is not."""
    key = np.arange(len(rank))
    if not content.all() or rank[0] == rank[-1] or 2 * len(np.unique(content[:256])) <= len(content[:256]) // 2:
        return key
    seen: dict[bytes, np.ndarray] = {}
    for share in np.split(key.copy(), np.flatnonzero(np.diff(rank)) + 1):
        key[share] = seen.setdefault(content[share].tobytes(), share)
    steps = np.argsort(batch, kind="stable")
    steps = steps[key[steps] == steps]
    last_step = int((batch[steps] == batch.max()).sum())
    tail_start = max(1, len(steps) - last_step + 1)
    for start in tail_start + np.flatnonzero(content[steps[tail_start:]] == content[steps[0]]):
        wrapped = steps[np.arange(len(steps) - start) % start]
        if len(seen) > 1 and np.array_equal(content[steps[start:]], content[wrapped]):
            same = np.arange(len(key))
            same[steps[start:]] = wrapped
            return _dense(same[key])
    return _dense(key)


def _agree(key: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each entry, whether it has the value that one chosen copy of its key has."""
    chosen = np.zeros(len(key), values.dtype)
    chosen[key] = values
    return chosen[key] == values


@derived
def evaluated(run: Run, epoch: Epoch) -> Evaluated | None:
    table = deliveries(run, epoch, "batch", "slot", "row", "position", "sample")
    rank, batch, slot, row, position, sample = (column.to_numpy() for column in table)
    kept: np.ndarray | slice = slice(None)
    reorders = False
    if (row != slot).any():
        kept = np.flatnonzero(row != REMOVED)
        kept = kept[np.lexsort((row[kept], batch[kept], rank[kept]))]
        reorders = bool((np.diff(kept) < 0).any())
        rank, batch, position, sample = rank[kept], batch[kept], position[kept], sample[kept]
    if not len(rank):
        return None

    def column(name: str) -> np.ndarray:
        return deliveries(run, epoch, name)[name].to_numpy()[kept]

    def by_content() -> Evaluated:
        # Not a sum of the two: a bundle keeps only equality.
        pairs = deliveries(run, epoch, "content", "tag").drop("rank")
        content = np.where(column("content") != 0, pairs.hash_rows().to_numpy()[kept], np.uint64(0))
        return Evaluated(epoch, rank, batch, position, sample, _stream_keys(rank, batch, content), False, reorders)

    if position.min() < 0:
        return by_content()
    key, has_order = _dense(position), True
    # Ranks that draw the same positions may each hold a part of the data.
    views = {(each.info.length, each.info.view) for each in epoch.passes.values()}
    if rank[0] != rank[-1] and (len(views) > 1 or 2 * (np.bincount(key) > 1).sum() > key.max() + 1):
        if not _agree(key, sample).all():
            root = (column("part").astype(np.int64) << PART_SHIFT) + sample
            key = _dense(root)
            has_order = bool(((np.diff(root) > 0) == (np.diff(position) > 0))[np.diff(rank) == 0].all())
        elif across_ranks(run, epoch) is not BY_INDEX:
            return by_content()
    return Evaluated(epoch, rank, batch, position, sample, key, has_order, reorders)

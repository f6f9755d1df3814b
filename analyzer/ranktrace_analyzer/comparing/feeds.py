"""What each loader of a run delivered, as a few compact arrays. Two large runs must fit in memory together."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace.digest import mix
from ranktrace_analyzer.comparing.token_prints import TOKEN_ASPECTS, row_prints
from ranktrace_analyzer.derived.deliveries import REMOVED, deliveries
from ranktrace_analyzer.derived.epochs import Loader, loaders, used_loaders
from ranktrace_analyzer.derived.layout import layout_of, one_rank_a_replica
from ranktrace_analyzer.derived.steps import PASS, batches_of
from ranktrace_analyzer.run import Run
from ranktrace_analyzer.shards.tally import tally_of
from ranktrace_analyzer.tokens.columns import by_pass

PART_SHIFT = 48  # an id is a root dataset's number, above an index in it


@dataclass(eq=False)
class Feed:
    """One rank of each replica. Batches are sorted by epoch, rank and number, and deliveries follow their batches."""

    run: Run
    name: str
    trains: bool
    replicas: int
    finished: list[bool]  # by epoch
    batches: pl.DataFrame  # as `batches_of` gives them, with fingerprints of all their rows
    owner: np.ndarray  # for each delivery, its row of `batches`
    slot: np.ndarray
    ids: np.ndarray | None  # None in a stream, and where each rank indexes a dataset of its own
    content: np.ndarray  # 0 if unknown
    prints: dict[str, np.ndarray]  # by aspect; 0 for a sample that has no token row of its own
    has_loose_rows: bool = False  # some token rows belong to no one sample, as in packs that a collator made

    def keeping(self, chosen: np.ndarray) -> "Feed":
        """Only these deliveries."""
        if chosen.all():
            return self
        arrays = {name: getattr(self, name) for name in ("owner", "slot", "ids", "content")}
        kept = {name: array[chosen] for name, array in arrays.items() if array is not None}
        return dataclasses.replace(self, **kept, prints={name: own[chosen] for name, own in self.prints.items()})

    def within(self, condition: pl.Expr) -> "Feed":
        """Only the batches that meet a condition."""
        chosen = self.batches.select(condition).to_series().to_numpy()
        if chosen.all():
            return self
        kept = self.keeping(chosen[self.owner])
        renumbered = (np.cumsum(chosen, dtype=np.int32) - 1)[kept.owner]
        return dataclasses.replace(kept, batches=self.batches.filter(chosen), owner=renumbered)


def _places(member: np.ndarray, batch: np.ndarray) -> np.ndarray:
    return member.astype(np.int64) << 32 | batch


def _member(epoch: np.ndarray | int, rank: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    return epoch * len(ranks) + ranks.searchsorted(rank)


def _batch_places(run: Run, batches: pl.DataFrame) -> np.ndarray:
    epoch, rank, batch = (batches[name].to_numpy() for name in ("epoch", "rank", "batch"))
    return _places(_member(epoch, rank, np.array(run.ranks)), batch)


def _has_ids(run: Run, loader: Loader) -> bool:
    tally = tally_of(run, loader.epochs[0]) if len(loader.epochs[0].passes) > 1 else None
    return not loader.first.info["stream"] and (tally is None or tally.relation != "own")


def _feed(run: Run, loader: Loader) -> tuple[Feed, np.ndarray]:
    """A feed without fingerprints, and which of its deliveries reached their batch."""
    chosen = [(rank, epoch.passes[rank].id) for epoch in loader.epochs for rank in one_rank_a_replica(run, epoch)]
    members = pl.DataFrame(chosen, dict.fromkeys(PASS, pl.Int32), orient="row")
    batches = batches_of(run, loader).join(members, PASS, "semi").sort("epoch", "rank", "batch")
    places, ranks, has_ids = _batch_places(run, batches), np.array(run.ranks), _has_ids(run, loader)
    parts: list[list[np.ndarray]] = []
    for epoch in loader.epochs:
        whole = deliveries(run, epoch, "batch", "slot", "row", "part", "sample", "content", "tag")
        for frame in whole.iter_slices(2**20) if len(places) else ():
            rank, batch, slot, row, part, sample, content, tag = (column.to_numpy() for column in frame)
            own = _places(_member(epoch.number, rank, ranks), batch)
            owner = places.searchsorted(own).clip(max=len(places) - 1).astype(np.int32)
            ids = sample | part.astype(np.int64) << PART_SHIFT
            both = np.where((content | tag) != 0, mix(content) + tag, np.uint64(0))
            known = places[owner] == own
            parts.append([column[known] for column in (owner, slot, ids, both, row != REMOVED)])
    empty = [np.zeros(0, kind) for kind in (np.int32, np.int32, np.int64, np.uint64, bool)]
    owner, slot, ids, content, reached = (np.concatenate(column) for column in zip(empty, *parts))
    facts = loader.name, loader.phase == "train", layout_of(run, loader.epochs[0]).replicas
    finished = [epoch.finished for epoch in loader.epochs]
    indices = ids if has_ids and ids.min(initial=0) >= 0 else None
    return Feed(run, *facts, finished, batches, owner, slot, indices, content, {}), reached


class _Prints:
    """Adds up the fingerprints of token rows, for each delivery and each batch of a feed."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.ranks = feed, np.array(feed.run.ranks)
        self.places = _batch_places(feed.run, feed.batches)
        self.starts = feed.owner.searchsorted(np.arange(len(feed.batches) + 1, dtype=np.int32))
        self.by_batch = {aspect: np.zeros(len(feed.batches), np.uint32) for aspect in TOKEN_ASPECTS}

    def add(self, epoch: int, rows: pl.DataFrame) -> None:
        feed, slot = self.feed, rows["slot"].to_numpy()
        own = _places(_member(epoch, rows["rank"].to_numpy(), self.ranks), rows["batch"].to_numpy())
        owner = self.places.searchsorted(own).clip(max=len(self.places) - 1)
        known = self.places[owner] == own
        delivery = self.starts[owner] + slot
        placed = known & (slot >= 0) & (delivery < self.starts[owner + 1])
        feed.has_loose_rows |= bool((known & ~placed).any())
        for aspect in TOKEN_ASPECTS:
            prints = rows[aspect].to_numpy()
            if aspect not in feed.prints:
                feed.prints[aspect] = np.zeros(len(feed.owner), np.uint32)
            np.add.at(feed.prints[aspect], delivery[placed], prints[placed])
            np.add.at(self.by_batch[aspect], owner[known], prints[known])


def _used(feed: Feed) -> Feed:
    """Without the training batches that were read and thrown away on resuming, or prefetched and never reached."""
    used = pl.col("batch").filter("used")
    after_first, before_last = pl.col("batch") >= used.min().over(PASS), pl.col("batch") <= used.max().over(PASS)
    if not feed.trains or feed.batches["used"].all() or not feed.batches["used"].any():
        return feed
    finished = pl.col("epoch").is_in([number for number, done in enumerate(feed.finished, 1) if done])
    return feed.within((after_first & (before_last | finished)).fill_null(False))


def feeds_of(run: Run, by_digest: bool) -> dict[str, Feed]:
    """By the loader's name. It frees the run's tables."""
    chosen = used_loaders(run) or loaders(run)
    found = {loader: _feed(run, loader) for loader in chosen}
    run.forget()
    sums = {loader: _Prints(feed) for loader, (feed, _) in found.items() if len(feed.batches)}
    epochs = {
        (rank, each.id): epoch for loader in sums for epoch in loader.epochs for rank, each in epoch.passes.items()
    }
    for block in row_prints(run, by_digest):
        for epoch, rows in by_pass(block, epochs):
            sums[epoch.loader].add(epoch.number, rows)
    for own in sums.values():
        own.feed.batches = own.feed.batches.with_columns(pl.Series(*pair) for pair in own.by_batch.items())
    return {loader.name: _used(feed.keeping(reached)) for loader, (feed, reached) in found.items()}

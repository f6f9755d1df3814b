"""Reads the feeds of a run a block at a time, so that its tables are never held whole."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.digest import mix
from ranktrace.format.tables import REMOVED
from ranktrace_analyzer.comparing.feed import Feed
from ranktrace_analyzer.comparing.token_prints import TOKEN_ASPECTS, row_prints
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, loaders, used_loaders
from ranktrace_analyzer.derived.loaders.layout import layout_of, one_rank_a_replica
from ranktrace_analyzer.derived.loaders.steps import PASS, batches_of
from ranktrace_analyzer.derived.samples.deliveries import PART_SHIFT, deliveries
from ranktrace_analyzer.derived.samples.identity import has_own_datasets
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.reading.run import Run

_COLUMNS = ("pass_id", "batch", "slot", "row", "part", "sample", "content", "tag")
_KEPT = {"owner": np.int32, "slot": np.int32, "ids": np.int64, "content": np.uint64, "reached": bool}


class _Reader:
    """Gathers one loader's deliveries, and then the fingerprints of their token rows."""

    def __init__(self, run: Run, loader: Loader) -> None:
        self.run, self.loader, self.ranks, first = run, loader, np.array(run.ranks), loader.epochs[0]
        chosen = [(rank, epoch.passes[rank].id) for epoch in loader.epochs for rank in one_rank_a_replica(run, epoch)]
        members = pl.DataFrame(chosen, dict.fromkeys(PASS, pl.Int32), orient="row")
        self.batches = batches_of(run, loader).join(members, PASS, "semi").sort("epoch", "rank", "batch")
        self.places = self._places(self.batches["epoch"].to_numpy(), self.batches)
        self.replicas = layout_of(run, first).replicas
        self.has_ids = not first.first.info.stream and (len(first.passes) == 1 or not has_own_datasets(run, first))
        self.parts: dict[str, list[np.ndarray]] = {name: [np.zeros(0, kind)] for name, kind in _KEPT.items()}
        self.by_batch = {aspect: np.zeros(len(self.batches), np.uint32) for aspect in TOKEN_ASPECTS}
        self.by_delivery: dict[str, np.ndarray] = {}
        self.has_loose_rows = False

    def _places(self, epoch: np.ndarray | int, rows: pl.DataFrame) -> np.ndarray:
        member = self.ranks.searchsorted(rows["rank"].to_numpy()) + epoch * np.int64(len(self.ranks))
        return member << 32 | rows["batch"].to_numpy()

    def _owners(self, epoch: Epoch, rows: pl.DataFrame) -> tuple[np.ndarray, pl.DataFrame]:
        """The batch of each row. The rows of model-parallel peers have none, and are dropped."""
        places = self._places(epoch.number, rows)
        owner = self.places.searchsorted(places).clip(max=len(self.places) - 1).astype(np.int32)
        known = self.places[owner] == places
        return (owner, rows) if known.all() else (owner[known], rows.filter(known))

    def add_samples(self, epoch: Epoch, rows: pl.DataFrame) -> None:
        owner, rows = self._owners(epoch, rows)
        slot, row, part, sample, content, tag = (rows[name].to_numpy() for name in _COLUMNS[2:])
        both = np.where((content | tag) != 0, mix(content) + tag, np.uint64(0))
        columns = owner, slot.copy(), sample | part.astype(np.int64) << PART_SHIFT, both, row != REMOVED
        for parts, column in zip(self.parts.values(), columns):
            parts.append(column)

    def sort_samples(self) -> None:
        self.columns = {name: np.concatenate(self.parts.pop(name)) for name in _KEPT}
        owner = self.columns["owner"]
        if (owner[1:] < owner[:-1]).any():
            order = np.argsort(owner, kind="stable")
            for name in _KEPT:
                self.columns[name] = self.columns[name][order]
        self.starts = self.columns["owner"].searchsorted(np.arange(len(self.batches) + 1, dtype=np.int32))

    def add_prints(self, epoch: Epoch, rows: pl.DataFrame) -> None:
        owner, rows = self._owners(epoch, rows)
        slot = rows["slot"].to_numpy()
        delivery = self.starts[owner] + slot
        placed = (slot >= 0) & (delivery < self.starts[owner + 1])
        self.has_loose_rows |= not placed.all()
        for aspect in TOKEN_ASPECTS:
            prints = rows[aspect].to_numpy()
            if aspect not in self.by_delivery:
                self.by_delivery[aspect] = np.zeros(len(self.columns["owner"]), np.uint32)
            np.add.at(self.by_delivery[aspect], delivery[placed], prints[placed])
            np.add.at(self.by_batch[aspect], owner, prints)

    def feed(self) -> Feed:
        owner, slot, ids, content, reached = self.columns.values()
        return Feed(
            run=self.run,
            name=self.loader.name,
            trains=self.loader.phase == "train",
            replicas=self.replicas,
            finished=[epoch.finished for epoch in self.loader.epochs],
            batches=self.batches.with_columns(pl.Series(*pair) for pair in self.by_batch.items()),
            owner=owner,
            slot=slot,
            ids=ids if self.has_ids and ids.min(initial=0) >= 0 else None,
            content=content,
            prints=self.by_delivery,
            has_loose_rows=self.has_loose_rows,
        ).keeping(reached)


def _samples(run: Run, epochs: dict[tuple[int, int], Epoch]) -> Iterator[tuple[Epoch, pl.DataFrame]]:
    # Where one rank fetches for all, the others' indices take a join to find.
    dispatched = {epoch for epoch in epochs.values() if epoch.first.info.source == "dispatch"}
    yield from ((epoch, deliveries(run, epoch, *_COLUMNS)) for epoch in dispatched)
    run.forget()
    others = {key: epoch for key, epoch in epochs.items() if epoch not in dispatched}
    for block in blocks(run, *_COLUMNS, table="samples"):
        yield from by_pass(block, others)


def _used(feed: Feed) -> Feed:
    """Without the training batches that were read and thrown away on resuming, or prefetched and never reached."""
    used = pl.col("batch").filter("used")
    after_first, before_last = pl.col("batch") >= used.min().over(PASS), pl.col("batch") <= used.max().over(PASS)
    if not feed.trains or feed.batches["used"].all() or not feed.batches["used"].any():
        return feed
    finished = pl.col("epoch").is_in([number for number, done in enumerate(feed.finished, 1) if done])
    return feed.within((after_first & (before_last | finished)).fill_null(False))


def feeds_of(run: Run, by_digest: bool) -> dict[str, Feed]:
    """By the loader's name. A loader that delivered nothing has none. It frees the run's tables."""
    readers = {loader: _Reader(run, loader) for loader in used_loaders(run) or loaders(run)}
    readers = {loader: reader for loader, reader in readers.items() if len(reader.batches)}
    epochs = {
        (rank, own.id): epoch for loader in readers for epoch in loader.epochs for rank, own in epoch.passes.items()
    }
    for epoch, rows in _samples(run, epochs):
        readers[epoch.loader].add_samples(epoch, rows)
    for reader in readers.values():
        reader.sort_samples()
    for block in row_prints(run, by_digest):
        for epoch, rows in by_pass(block, epochs):
            readers[epoch.loader].add_prints(epoch, rows)
    return {loader.name: _used(reader.feed()) for loader, reader in readers.items()}

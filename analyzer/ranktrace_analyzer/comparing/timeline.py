"""Cuts two feeds to the part that both runs can speak for, and lays them on one clock."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ranktrace.format.events import Preflight
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.comparing.feed import Feed
from ranktrace_analyzer.comparing.joining import dense
from ranktrace_analyzer.findings.differences import Aspect, Compared, Difference
from ranktrace_analyzer.findings.wording import count_of

SIDES = ("A", "B")


@dataclass(eq=False)
class Timeline:
    """A tick is an optimizer step or, where no optimizer steps, a batch of each rank."""

    feeds: list[Feed]
    by_step: bool
    ticks: tuple[np.ndarray, ...]  # for each side, by batch; small numbers

    @property
    def name(self) -> str:
        return self.feeds[0].name

    @property
    def unit(self) -> str:
        return "step" if self.by_step else "batch"

    def of_deliveries(self, side: int) -> np.ndarray:
        return self.ticks[side][self.feeds[side].owner]

    def _batch_at(self, tick: int) -> dict[str, Any]:
        side = 0 if (self.ticks[0] == tick).any() else 1
        return self.feeds[side].batches.row(int((self.ticks[side] == tick).argmax()), named=True)

    def label(self, tick: int) -> str:
        batch = self._batch_at(tick)
        if self.by_step:
            return f"step {batch['step']}"
        return f"{'epoch' if self.feeds[0].trains else 'pass'} {batch['epoch']}, batch {batch['batch']}"

    def difference(self, aspect: Aspect, message: str, tick: int, **details: Any) -> Difference:
        step, where = self._batch_at(tick)["step"], f"{self.name} loader, {self.label(tick)}"
        if not self.by_step:
            step, where = (step - 1, f"{where}, after step {step - 1}") if step > 1 else (None, where)
        return Difference(aspect, message, self.name, step, where, **details)


def _clock(by_step: bool) -> pl.Expr:
    return pl.col("step") if by_step else pl.col("epoch").cast(pl.Int64) * 2**32 + pl.col("batch")


def _common_training(feeds: list[Feed], stopped: list[bool], by_step: bool, found: Compared) -> list[Feed]:
    clock, name, condition = _clock(by_step), feeds[0].name, pl.col("batch").is_not_null()
    firsts = [feed.batches.select(clock.min()).item() for feed in feeds]
    if by_step and firsts[0] != firsts[1]:
        late = SIDES[firsts[1] > firsts[0]]
        found.not_compared.append(f"{name}: the steps before {max(firsts)}, at which {late} begins")
        condition &= clock >= max(firsts)
    for side, feed, has_stopped in zip(SIDES, feeds, stopped):
        if has_stopped:
            # Ranks stop at different places, and the last step of each may be half there.
            end = feed.batches.group_by("rank").agg(end=clock.max()).select(pl.col("end").min()).item()
            condition &= clock <= end if feed.finished[-1] else clock < end
            place = f"step {end}" if by_step else "the batch"
            found.not_compared.append(f"{name}: anything beyond {place} in which {side} stops")
    return [feed.within(condition) for feed in feeds]


def _common_passes(feeds: list[Feed], stopped: list[bool], resumed: bool, found: Compared) -> list[Feed]:
    """A resumed run lacks the first evaluations, and a stopped one the last."""
    name = feeds[0].name
    counts = [len(feed.finished) - (has_stopped and not feed.finished[-1]) for feed, has_stopped in zip(feeds, stopped)]
    both = min(counts)
    if counts[0] != counts[1] and not resumed and not stopped[counts[1] < counts[0]]:
        message = f"A makes {count_of(counts[0], 'pass')} over the {name} loader, and B makes {counts[1]:,}"
        found.differences.append(Difference("loaders", message, name))
    elif both < max(len(feed.finished) for feed in feeds):
        found.not_compared.append(f"{name}: the passes that only one run made or finished")
    kept = []
    for feed, count in zip(feeds, counts):
        skipped = count - both if resumed else 0
        feed = feed.within(pl.col("epoch").is_between(skipped + 1, skipped + both))
        kept.append(dataclasses.replace(feed, batches=feed.batches.with_columns(pl.col("epoch") - skipped)))
    return kept


def timeline_of(feeds: list[Feed], stopped: list[bool], resumed: bool, found: Compared) -> Timeline | None:
    """`stopped` says which runs failed, or have no end. None if the feeds have no part in common."""
    by_step = feeds[0].trains and any((feed.batches["step"] > 1).any() for feed in feeds)
    if by_step and all(feed.run.all(Preflight) for feed in feeds) and feeds[0].replicas == feeds[1].replicas:
        by_step = False  # most of their batches were in no step
    elif by_step:
        feeds = [feed.within(pl.col("step") != NO_STEP) for feed in feeds]
    if not feeds[0].trains:
        feeds = _common_passes(feeds, stopped, resumed, found)
    elif all(len(feed.batches) for feed in feeds):
        feeds = _common_training(feeds, stopped, by_step, found)
    if not all(len(feed.batches) for feed in feeds):
        return None
    a, b, _ = dense(*(feed.batches.select(_clock(by_step)).to_series().to_numpy() for feed in feeds))
    return Timeline(feeds, by_step, (a, b))

"""Counts an epoch's deliveries by index: what was shared between replicas, and what was never read."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.layout import layout_of, one_rank_a_replica
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.loaders.samplers import draws_random_numbers, sampling_of
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, deliveries
from ranktrace_analyzer.derived.samples.spread import NOT_CHANCE
from ranktrace_analyzer.findings.evidence import Coverage
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES
from ranktrace_analyzer.reading.run import Run, derived

BINS = 96
AGREEING_TAGS = 0.95  # of the shared indices; a few labels may be redrawn, as by label noise
MOST_PADDING = 0.25  # of the deliveries; more repeats than this need the contents to say whose data they are

# Whether an index names one sample on every rank (`shared`), or each rank has its `own` dataset.
Relation = Literal["shared", "own", "unknown"]


def _nothing() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass
class Tally:
    relation: Relation
    delivered: int  # by one rank of each replica
    same_view: bool  # all ranks' loaders index the same positions
    across: int = 0  # deliveries of a sample that another replica also got
    within: int = 0  # repeats inside one rank
    repeated: np.ndarray = field(default_factory=_nothing)  # root indices of the samples on several replicas
    same_content: bool = True  # the repeats were alike, and not augmented apart
    length: int = 0  # summed over replicas, where each has its own dataset
    missing: int = 0
    missing_samples: np.ndarray = field(default_factory=_nothing)  # root indices, where they are known
    coverage: Coverage | None = None


def _root_indices(run: Run, each: Pass, positions: np.ndarray) -> np.ndarray:
    if each.info.view is None:
        return positions
    chunks = run.processes[each.rank].chunks("views", ["view", "sample"])
    parts = [pl.DataFrame(chunk).filter(view=each.info.view)["sample"].to_numpy() for chunk in chunks]
    view = np.concatenate([_nothing(), *parts])
    return view[positions[positions < len(view)]]  # a very large view is not stored


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, and those that occur more than once."""
    ordered = np.sort(keys)
    again = np.zeros(len(ordered), bool)
    again[1:] = ordered[1:] == ordered[:-1]
    repeats = ordered[again]
    return ordered[~again], repeats[np.diff(repeats, prepend=-1) != 0]


def _relation(run: Run, epoch: Epoch, shared: pl.DataFrame) -> Relation:
    """Whether the indices that several ranks read named the same samples."""
    known = shared.filter(pl.col("has_content"))
    if len(known) and 2 * known["one_content"].sum() >= len(known):
        return "shared"
    if len(known) and not draws_random_numbers(run, epoch):
        return "own"
    tagged = shared.filter(pl.col("tag") != 0)
    if not len(tagged):
        return "unknown"
    if tagged["one_tag"].sum() < AGREEING_TAGS * len(tagged):
        return "own"
    # Labels that agree prove something only if they vary.
    by_chance = (tagged["tag"].unique_counts() / len(tagged)).pow(2).sum()
    return "shared" if len(tagged) * math.log(by_chance) < math.log(NOT_CHANCE) else "unknown"


def _count_repeats(run: Run, epoch: Epoch, tally: Tally, ranks: list[int], key: pl.Expr, again: np.ndarray) -> None:
    frame = deliveries(run, epoch, "position", "part", "sample", "content", "tag")
    groups = (
        frame.filter(key.is_in(pl.Series(again).implode()), pl.col("rank").is_in(ranks))
        .group_by(key.alias("key"))
        .agg(
            pl.col("sample", "tag").first(),
            copies=pl.len(),
            ranks=pl.col("rank").n_unique(),
            has_content=pl.col("content").min() != 0,
            one_content=pl.col("content").min() == pl.col("content").max(),
            one_tag=pl.col("tag").min() == pl.col("tag").max(),
        )
    )
    shared = groups.filter(pl.col("ranks") > 1)
    tally.within = int((groups["copies"] - groups["ranks"]).sum())
    tally.across = int(shared["ranks"].sum()) - len(shared)
    tally.repeated = shared["sample"].to_numpy()
    tally.same_content = 2 * shared["one_content"].sum() >= len(shared)
    sampling = sampling_of(run, epoch)
    is_padding = tally.across <= sampling.padding_budget and tally.across < MOST_PADDING * tally.delivered
    if len(shared) and not sampling.splits and not is_padding:
        tally.relation = _relation(run, epoch, shared)


def _picture(epoch: Epoch, length: int, seen: np.ndarray, again: np.ndarray) -> Coverage:
    bins = min(BINS, length)
    edges = np.array([length * number // bins for number in range(bins + 1)])
    read, more = (np.diff(np.searchsorted(positions, edges)) for positions in (seen, again))
    title = f"the {length:,} samples in dataset order, {epoch.label}"
    return Coverage(title, (np.diff(edges) - read).tolist(), (read - more).tolist(), more.tolist())


def _count_missing(run: Run, tally: Tally, each: Pass, seen: np.ndarray) -> None:
    length = each.info.length or 0
    seen = seen[(seen >= 0) & (seen < length)]
    tally.length += length
    tally.missing += length - len(seen)
    if len(seen) < length and len(tally.missing_samples) < MOST_SAMPLES:
        unread = np.ones(min(length, 16 * len(seen) + 2**20), bool)
        unread[seen[seen < len(unread)]] = False
        found = _root_indices(run, each, np.flatnonzero(unread))
        tally.missing_samples = np.union1d(tally.missing_samples, found)[:MOST_SAMPLES]


def _has_other_indices(run: Run, each: Pass, frame: pl.DataFrame) -> bool:
    """Whether samples are named by the rows that a wrapper read. Those that it never read then have no name."""
    if not each.info.roots[0].wraps:
        return False
    own = frame.filter(rank=each.rank)
    return not np.array_equal(_root_indices(run, each, own["position"].to_numpy()), own["sample"].to_numpy())


@derived
def tally_of(run: Run, epoch: Epoch) -> Tally | None:
    """None for a stream, and for a dataset whose keys are not indices."""
    if epoch.first.info.stream:
        return None
    frame = deliveries(run, epoch, "position", "part", "sample")
    if (frame["position"] == -1).any():
        return None
    members, ranks = epoch.passes.values(), one_rank_a_replica(run, epoch)
    same_view = len({(each.info.length, each.info.view) for each in members}) == 1
    same_roots = len({tuple(root[:2] for root in each.roots) for each in members}) == 1
    judged = frame if len(ranks) == len(members) else frame.filter(pl.col("rank").is_in(ranks))
    tally = Tally("shared" if same_view or same_roots else "own", len(judged), same_view)

    key = pl.col("position") if same_view else ROOT_INDEX
    seen, again = _distinct(judged.select(key).to_series().to_numpy())
    if len(again) and tally.relation == "shared":
        _count_repeats(run, epoch, tally, ranks, key, again)
    if same_view and tally.relation != "own":
        if epoch.length:
            tally.coverage = _picture(epoch, epoch.length, seen, again)
        _count_missing(run, tally, epoch.first, seen if judged is frame else _distinct(frame["position"].to_numpy())[0])
        if tally.missing and _has_other_indices(run, epoch.first, frame):
            tally.missing_samples = _nothing()
        return tally
    by_rank = frame.partition_by("rank", as_dict=True)
    for group in layout_of(run, epoch).groups(epoch.ranks):
        positions = by_rank.get((group[0],), frame.clear())["position"].to_numpy()
        own = _distinct(positions)[0]
        if not same_view and not same_roots:
            tally.within += len(positions) - len(own)
        _count_missing(run, tally, epoch.passes[group[0]], own)
        if tally.missing and _has_other_indices(run, epoch.passes[group[0]], frame):
            tally.missing_samples = _nothing()
    return tally

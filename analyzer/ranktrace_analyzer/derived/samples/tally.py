"""Counts an epoch's deliveries by index: what was shared between replicas, and what was never read."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.loaders.samplers import draws_random_numbers, sampling_of
from ranktrace_analyzer.derived.samples.coverage import Covered, bin_edges, covered, first_unread
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, delivered
from ranktrace_analyzer.derived.samples.repeats import is_among, repeats_of
from ranktrace_analyzer.derived.samples.spread import NOT_CHANCE
from ranktrace_analyzer.findings.evidence import Coverage
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run, derived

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


def _view_of(run: Run, each: Pass) -> np.ndarray | None:
    """The root index at each position, if they differ. A very large view is not stored, and so is empty."""
    if each.info.view is None:
        return None
    chunks = run.processes[each.rank].chunks("views", ["view", "sample"])
    parts = [pl.DataFrame(chunk).filter(view=each.info.view)["sample"].to_numpy() for chunk in chunks]
    return np.concatenate([_nothing(), *parts])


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


def _shared_samples(frame: pl.DataFrame, key: pl.Expr) -> tuple[int, pl.DataFrame]:
    """The repeats inside one rank, and a row for each sample that several ranks read."""
    groups = frame.group_by(key.alias("key")).agg(
        pl.col("sample", "tag").first(),
        copies=pl.len(),
        ranks=pl.col("rank").n_unique(),
        has_content=pl.col("content").min() != 0,
        one_content=pl.col("content").min() == pl.col("content").max(),
        one_tag=pl.col("tag").min() == pl.col("tag").max(),
    )
    return int((groups["copies"] - groups["ranks"]).sum()), groups.filter(pl.col("ranks") > 1).drop("key", "copies")


def _count_repeats(run: Run, epoch: Epoch, tally: Tally, judged: Pieces, key: pl.Expr, again: np.ndarray) -> None:
    columns = ("rank", "position", "part", "sample", "content", "tag")
    if len(again) <= sizes.PIECE_ROWS:  # as padding makes; the other rows need not be joined
        judged = judged.changed(lambda frame: frame.filter(is_among(key, again)), *columns)
    within, parts = zip(*judged.partitioned(key, *columns).map(lambda frame: _shared_samples(frame, key)))
    shared = pl.concat(parts)
    tally.within = sum(within)
    tally.across = int(shared["ranks"].cast(pl.Int64).sum()) - len(shared)
    tally.repeated = shared["sample"].to_numpy()
    tally.same_content = 2 * shared["one_content"].sum() >= len(shared)
    sampling = sampling_of(run, epoch)
    is_padding = tally.across <= sampling.padding_budget and tally.across < MOST_PADDING * tally.delivered
    if len(shared) and not sampling.splits and not is_padding:
        tally.relation = _relation(run, epoch, shared)


def _picture(epoch: Epoch, length: int, cover: Covered) -> Coverage:
    edges = bin_edges(length)
    more = np.diff(cover.again.searchsorted(edges))
    title = f"the {length:,} samples in dataset order, {epoch.label}"
    return Coverage(title, (np.diff(edges) - cover.read).tolist(), (cover.read - more).tolist(), more.tolist())


def _count_missing(run: Run, epoch: Epoch, tally: Tally, each: Pass, rows: Pieces, cover: Covered) -> None:
    length, seen = each.info.length or 0, int(cover.read.sum())
    tally.length += length
    tally.missing += length - seen
    if seen < length and len(tally.missing_samples) < MOST_SAMPLES:
        below, view = min(length, 16 * seen + 2**20), _view_of(run, each)
        if view is None:
            found = first_unread(rows, cover, below, MOST_SAMPLES)
        else:
            found = view[first_unread(rows, cover, min(below, len(view)), len(view))]
        tally.missing_samples = np.union1d(tally.missing_samples, found)[:MOST_SAMPLES]
    if tally.missing and _has_other_indices(run, epoch, each):
        tally.missing_samples = _nothing()


def _has_other_indices(run: Run, epoch: Epoch, each: Pass) -> bool:
    """Whether samples are named by the rows that a wrapper read. Those that it never read then have no name."""
    if not each.info.roots[0].wraps:
        return False
    view = _view_of(run, each)
    for frame in delivered(run, epoch, [each.rank]).frames("position", "sample"):
        positions = frame["position"].to_numpy()
        indices = positions if view is None else view[positions[positions < len(view)]]
        if not np.array_equal(indices, frame["sample"].to_numpy()):
            return True
    return False


@derived
def tally_of(run: Run, epoch: Epoch) -> Tally | None:
    """None for a stream, and for a dataset whose keys are not indices."""
    if epoch.first.info.stream:
        return None
    rows = delivered(run, epoch)
    if rows.total(pl.col("position") == -1):
        return None
    members, ranks = epoch.passes.values(), one_rank_a_replica(run, epoch)
    same_view = len({(each.info.length, each.info.view) for each in members}) == 1
    same_roots = len({tuple(root[:2] for root in each.roots) for each in members}) == 1
    judged = rows if len(ranks) == len(members) else delivered(run, epoch, ranks)
    tally = Tally("shared" if same_view or same_roots else "own", len(judged), same_view)

    if same_view:
        cover = covered(judged, epoch.length or 0)
        if len(cover.again):
            _count_repeats(run, epoch, tally, judged, pl.col("position"), cover.again)
        if tally.relation != "own":
            if epoch.length:
                tally.coverage = _picture(epoch, epoch.length, cover)
            with_peers = cover if judged is rows else covered(rows, epoch.length or 0)
            _count_missing(run, epoch, tally, epoch.first, rows, with_peers)
            return tally
    elif same_roots and len(again := repeats_of(judged, ROOT_INDEX).again):
        _count_repeats(run, epoch, tally, judged, ROOT_INDEX, again)
    for rank in ranks:
        own = delivered(run, epoch, [rank])
        cover = covered(own, epoch.passes[rank].info.length or 0)
        if not same_view and not same_roots:
            tally.within += len(own) - cover.distinct
        _count_missing(run, epoch, tally, epoch.passes[rank], own, cover)
    return tally

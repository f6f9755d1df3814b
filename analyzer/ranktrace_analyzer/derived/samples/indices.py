"""Tells indices from keys. A sampler may draw record numbers, which are the job's data and no place in a dataset."""

import polars as pl

from ranktrace.format.events import Raised
from ranktrace_analyzer.derived.loaders.passes import Pass, passes
from ranktrace_analyzer.derived.samples.stored import all_samples
from ranktrace_analyzer.reading.run import Run, derived

_UNKNOWN = -1


def _bound(each: Pass, length: int | None) -> int:
    """Indices lie below this. A sampler that was sized on another dataset draws indices all the same."""
    if length is None:
        length = each.setting("listed", "num_samples")
    return max(length or 0, each.setting("sized_on") or 0)


def _root_bound(each: Pass, part: int) -> int:
    roots = each.info.roots
    return _bound(each, roots[part].length) if 0 <= part < len(roots) else 0


def _family(each: Pass) -> tuple[object, ...]:
    """What the passes of one loader share, on every rank."""
    return each.info.site, *(kind for kind, _, _ in each.roots)


def _extremes(drawn: pl.DataFrame) -> pl.DataFrame:
    return drawn.group_by("rank", "pass_id", "part").agg(
        lowest=pl.min_horizontal(pl.col("position").min(), pl.col("sample").min()),
        position=pl.col("position").max(),
        sample=pl.col("sample").max(),
    )


@derived
def keyed_passes(run: Run) -> set[tuple[int, int]]:
    """By rank and pass id. One number that is no index shows that none of its dataset's are."""
    extremes = all_samples(run).collect(_extremes, "rank", "pass_id", "part", "position", "sample")
    keyed = set()
    for rank, pass_id, part, lowest, position, sample in extremes.iter_rows():
        each = passes(run).get((rank, pass_id))
        if each is None:
            continue
        if lowest < _UNKNOWN or position >= _bound(each, each.info.length) or sample >= _root_bound(each, part):
            keyed.add(each)
    if not keyed:
        return set()
    families, datasets = {_family(each) for each in keyed}, {each.roots for each in keyed}
    return {key for key, each in passes(run).items() if _family(each) in families or each.roots in datasets}


def fetched_indices(run: Run, rank: int, failure: Raised) -> list[int]:
    """The root indices that a failed fetch asked for; none if it asked by key."""
    each, asked = passes(run).get((rank, failure.place[0])), failure.samples
    if each is None or not asked or (rank, each.id) in keyed_passes(run):
        return []
    bound = max((_bound(each, length) for _, length, _ in each.roots), default=0)
    # The index just past the end is a sampler's commonest slip.
    return asked if min(asked) >= _UNKNOWN and max(asked) <= bound else []

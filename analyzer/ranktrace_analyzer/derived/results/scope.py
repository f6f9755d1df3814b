"""Sorts results into those that stand for a whole evaluation, one rank's shares, and those that cannot be judged."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ranktrace_analyzer.derived.results.arrangements import own_share
from ranktrace_analyzer.derived.results.columns import results
from ranktrace_analyzer.derived.results.matching import Match
from ranktrace_analyzer.derived.results.origins import Origin, origins
from ranktrace_analyzer.reading.run import Run, derived

Traced = tuple[Origin, Match]
Left = Literal["unfinished", "no values", "untraced", "in pieces", "excerpt"]


@dataclass
class Scope:
    whole: list[Traced] = field(default_factory=list)
    shares: list[Traced] = field(default_factory=list)
    left: list[tuple[Origin, Left]] = field(default_factory=list)  # the others, and why they cannot be judged


def held(match: Match) -> np.ndarray:
    """By key: how many rows of the result hold the sample."""
    return np.bincount(match.keys, minlength=match.rows.distinct)


def _is_share(origin: Origin, match: Match) -> bool:
    rows = match.rows
    share = rows.shares.get(origin.result.rank, range(0))
    if len(match.entries) >= rows.distinct and (match.is_right or held(match).all()):
        return False
    if match.pattern == "share":
        return True
    return len(match.entries) == len(share) and bool(np.isin(rows.key[share.start : share.stop], match.keys).all())


def is_another_ranks_share(origin: Origin, match: Match) -> bool:
    owner = int(match.rows.rank[match.entries[0]])
    return owner not in origin.result.ranks and np.array_equal(match.entries, own_share(match.rows, owner))


def _is_excerpt(origin: Origin, match: Match) -> bool:
    """A short result was picked on purpose, unless what it lacks is the end of the last step, or whole ranks."""
    rows = match.rows
    if len(match.entries) >= rows.distinct or is_another_ranks_share(origin, match):
        return False
    lost = rows.original[held(match) == 0]
    if match.pattern != "other" and 2 * len(lost) < rows.distinct and rows.batch[lost].min() == rows.batch.max() > 0:
        return False
    kept_ranks = rows.rank[rows.original[match.keys]]
    return len(np.unique(kept_ranks)) < 2 or bool(np.isin(rows.rank[lost], kept_ranks).any())


@derived
def _lengths_by_line(run: Run) -> dict[Hashable, set[int]]:
    found: dict[Hashable, set[int]] = defaultdict(set)
    for result in results(run):
        found[result.rank, result.site, result.place[0]].update(map(len, result.columns))
    return found


@derived
def _held_by_line(run: Run) -> dict[Hashable, np.ndarray]:
    """By key: whether any of the results that one rank saved from one line holds the sample."""
    found: dict[Hashable, np.ndarray] = {}
    for origin in origins(run):
        if (match := origin.match) is not None and len(match.entries) < match.rows.distinct:
            line = origin.result.rank, origin.result.site, match.rows
            found.setdefault(line, np.zeros(match.rows.distinct, bool))[match.keys] = True
    return found


def _is_chunk(run: Run, origin: Origin, match: Match) -> bool:
    """Saved while the evaluation went on, or beside a shorter file from the same line, or ones that hold the rest."""
    result, rows, size = origin.result, match.rows, len(match.entries)
    if size >= rows.distinct:
        return False
    own = rows.epoch.passes[result.rank]
    if result.place[0] == own.id and result.place[1] < own.batches - 1:
        return True
    if _held_by_line(run)[result.rank, result.site, rows].all():
        return True
    lengths = _lengths_by_line(run)[result.rank, result.site, result.place[0]]
    return any(rows.distinct - size <= length < size for length in lengths)


def _is_bare_index(origin: Origin, match: Match) -> bool:
    """Indices with nothing beside them, which may as well be a split or a ranking."""
    alone = sum(len(column) == len(match.column) for column in origin.result.columns) == 1
    return alone and match.channel is not None and match.channel.kind == "index"


@derived
def scope(run: Run) -> Scope:
    found = Scope()
    for origin in origins(run):
        match = origin.match
        if origin.unfinished:
            found.left.append((origin, "unfinished"))
        elif match is None:
            found.left.append((origin, "untraced" if run.has_values else "no values"))
        elif (match.pattern == "dataset" and not match.decided) or _is_bare_index(origin, match):
            found.left.append((origin, "untraced"))
        elif _is_chunk(run, origin, match):
            found.left.append((origin, "in pieces"))
        elif _is_share(origin, match):
            found.shares.append((origin, match))
        elif _is_excerpt(origin, match):
            found.left.append((origin, "excerpt"))
        else:
            found.whole.append((origin, match))
    return found


def by_cause(traced: Iterable[Traced], cause: Callable[[Match], Hashable] = lambda match: None) -> list[list[Traced]]:
    """A job that evaluates every epoch repeats its fault every epoch, and in every file that it saves."""
    found: dict[Hashable, list[Traced]] = defaultdict(list)
    for origin, match in traced:
        found[match.rows.epoch.loader, cause(match)].append((origin, match))
    return list(found.values())

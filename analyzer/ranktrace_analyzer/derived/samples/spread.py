"""Tells content that several readers were given by mistake from the duplicates that any dataset has.

A dataset's own duplicates fall on readers by chance, so some fall twice on one reader. Copies that come from bad
sharding never do.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.samples.repeats import distinct_and_repeated, is_among, repeats_of
from ranktrace_analyzer.parallel.pieces import Pieces

FEWEST_CONTENTS = 4  # any dataset may have fewer duplicates than this, placed anyhow
SUSPICIOUS_SHARE = 0.15  # of the deliveries: repeats worth a warning, where they are too few to rule out chance
PLAIN_SHARE = 0.2  # of the deliveries: too many repeats to be a dataset's neighbouring duplicates
NOT_CHANCE = 1e-4  # a run is checked for few such things, so this rarely alarms
DEVIATIONS = 4  # the same bound, for a count
FIRST_ROUND, EARLY_REPEATS = 0.9, 0.1  # a loop has shown most of its contents before it repeats more than a few
OWN_DUPLICATES = 0.05  # of a reader's deliveries; with more, it has begun another round
_MIRROR_SAMPLES = 256


@dataclass
class Spread:
    copies: pl.DataFrame  # every delivery of a content that several readers got
    extra: int  # deliveries beyond the first of each
    certain: bool
    everything: bool  # no content came only once
    mirrored: bool = False  # readers got the same contents in the same order


def starts_of_readers(frame: pl.DataFrame) -> pl.DataFrame:
    """As much as `mirrored_readers` looks at."""
    return frame.filter(pl.int_range(pl.len()).over("reader") < _MIRROR_SAMPLES)


def mirrored_readers(frame: pl.DataFrame, column: str) -> list[list[int]]:
    """The groups of readers that began with the same varied values, in the same order."""
    starts = frame.group_by("reader").agg(pl.col(column).head(_MIRROR_SAMPLES))
    lengths = starts[column].list.len().sort()
    groups = defaultdict(list)
    for reader, values in starts.iter_rows():
        # The median: a rank that died early should not shorten what the others are compared on.
        start = tuple(values[: lengths[(len(lengths) - 1) // 2]])
        if len(set(start)) >= FEWEST_CONTENTS:
            groups[start].append(reader)
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)


def _chance_apart(copies: np.ndarray, readers: int) -> np.ndarray:
    """The chance that so many copies, dealt at random, all fall on different readers."""
    return np.cumprod(1 - np.arange(readers) / readers)[copies - 1]


def _timed(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(at=pl.int_range(pl.len(), dtype=pl.Int32).over("reader"))


def _starts_over(frame: pl.DataFrame, column: str) -> bool:
    """Whether repeats begin only once nearly everything has come: a stream that loops, and deals its shards anew."""
    firsts = frame.group_by(column).agg(pl.col("at").min())["at"]
    end = firsts.quantile(FIRST_ROUND, "lower")
    early = int((frame["at"] <= end).sum()) - int((firsts <= end).sum())
    return early <= EARLY_REPEATS * min(len(frame) - len(firsts), len(firsts))


def find_spread(frame: pl.DataFrame, column: str, readers: int, seeds_differ: bool = False) -> Spread | None:
    """`frame` has a `reader` column, and holds each reader's samples in the order read."""
    found = _find_spread(frame, column, readers)
    if found is None or found.mirrored:
        return found
    timed = _timed(frame)
    if _starts_over(timed, column) and not (seeds_differ and found.certain):
        return None
    # Duplicates that are neighbours in the data always fall on different readers, at about the same moment.
    own = timed.join(found.copies.select(column).unique(), column, "semi")
    gaps = own.group_by(column).agg(pl.col("at").max() - pl.col("at").min())["at"]
    is_plain = seeds_differ or (found.certain and found.extra >= PLAIN_SHARE * len(frame) and not found.everything)
    return found if is_plain or 2 * (gaps <= 1).sum() <= len(gaps) else None


def may_only_start_over(frame: pl.DataFrame, column: str, readers: int) -> bool:
    """Whether readers share more than chance explains, but so late that the stream may have begun another round."""
    found = _find_spread(frame, column, readers)
    return found is not None and found.certain and _starts_over(_timed(frame), column)


def find_in_first_round(frame: pl.DataFrame, column: str, readers: int) -> Spread | None:
    """In a pass that never ends, each reader's own later rounds hide what readers shared in their first."""
    repeats = (~pl.col(column).is_first_distinct()).cum_sum().over("reader")
    timed = _timed(frame)
    ends = timed.filter(repeats <= OWN_DUPLICATES * pl.col("at")).group_by("reader").agg(pl.col("at").max())
    first = timed.filter(pl.col("at") <= ends["at"].min()).drop("at")
    found = find_spread(first, column, readers) if len(first) < len(frame) else None
    return found if found and found.certain and found.extra >= PLAIN_SHARE * len(first) else None


def is_plainly_unshared(rows: Pieces, column: str, readers: int) -> bool:
    """Whether most contents come once, and chance explains the rest. If not, the rows must be held and judged whole."""
    distinct, again = repeats_of(rows, pl.col(column))
    if 2 * distinct <= len(rows):
        return False
    if len(again) < FEWEST_CONTENTS:
        return True
    copies = rows.filter(is_among(pl.col(column), again))
    return _judge_copies(copies, len(rows), rows.collect(starts_of_readers), column, readers) is None


def _find_spread(frame: pl.DataFrame, column: str, readers: int) -> Spread | None:
    again = distinct_and_repeated(frame[column].to_numpy())[1]
    if len(again) < FEWEST_CONTENTS:
        return None
    return _judge_copies(frame.filter(is_among(pl.col(column), again)), len(frame), frame, column, readers)


def _judge_copies(copies: pl.DataFrame, total: int, starts: pl.DataFrame, column: str, readers: int) -> Spread | None:
    """`copies` are those of `total` deliveries whose content comes more than once."""
    if readers < 2:
        return None
    groups = copies.group_by(column).agg(copies=pl.len(), readers=pl.col("reader").n_unique())
    everything = len(copies) == total

    def spread(chosen: pl.DataFrame, certain: bool, mirrored: bool = False) -> Spread:
        own = copies if len(chosen) == len(groups) else copies.join(chosen, column, "semi", maintain_order="left")
        return Spread(own, int(chosen["readers"].sum()) - len(chosen), certain, everything, mirrored)

    if mirrored_readers(starts, column):
        return spread(groups.filter(pl.col("readers") > 1), certain=True, mirrored=True)
    possible = groups.filter(pl.col("copies") <= readers)
    apart = possible.filter(pl.col("copies") == pl.col("readers"))
    if len(apart) < FEWEST_CONTENTS:
        return None
    chance = _chance_apart(possible["copies"].to_numpy().astype(np.int64), readers)
    clashes, expected = len(possible) - len(apart), float((1 - chance).sum())
    if len(apart) == len(groups):
        certain = np.log(np.maximum(chance, 1e-300)).sum() < math.log(NOT_CHANCE)
        found = spread(apart, bool(certain))
        return found if certain or found.extra >= SUSPICIOUS_SHARE * total else None
    deviation = math.sqrt(float((chance * (1 - chance)).sum()) + 1)
    return spread(apart, True) if 2 * clashes <= expected and expected - clashes > DEVIATIONS * deviation else None


def hides_sharing(frame: pl.DataFrame, column: str) -> bool:
    """Whether most contents went to several readers, and so often that each reader's own repeats hide any pattern."""
    readers = frame.group_by(column).agg(pl.col("reader").n_unique())["reader"]
    return 2 * (readers > 1).sum() > len(readers) and not _starts_over(_timed(frame), column)

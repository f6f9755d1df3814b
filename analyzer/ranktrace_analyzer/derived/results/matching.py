"""Finds the rows of an evaluation that one column of a result holds."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.results.arrangements import Pattern, arrangements
from ranktrace_analyzer.derived.results.channels import Channel, channels
from ranktrace_analyzer.derived.results.columns import Column, first_seen_codes
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.values import Values
from ranktrace_analyzer.reading.run import Run, derived

# Class predictions decide an order only if a shuffle of them would fit it once in 2**bits tries. Many wrong orders
# are tried and one right one, so a wrong one needs more.
BITS_FOR_RIGHT_ORDER, BITS_FOR_WRONG_ORDER = 10, 16
FEWEST_ALIKE_ROWS = 8  # that show, whatever their order, that a column came from a channel
DISTINCT_SHARE = 0.9  # of the samples need a value of their own; a dataset may hold a few natural duplicates
_HEAD = 64

# The channels that each view of a column may equal.
_SOURCES = {
    "result": ("output", "scored", "field", "top", "sent-rows"),
    "result-ranking": ("ranking",),
    "result-top": ("top",),
    "result-classes": ("top",),
    "result-index": ("index",),
}


@dataclass(eq=False)
class Match:
    column: Column
    rows: Evaluated
    channel: Channel | None  # None if only the number of rows is known
    pattern: Pattern
    entries: np.ndarray  # the entry of `rows` that each row of the column holds
    decided: bool = True  # if not, these are the right entries in an unknown order

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return self.rows.key[self.entries]

    @functools.cached_property
    def is_repeat(self) -> np.ndarray:
        """For each row, whether an earlier one holds its sample."""
        places, first = np.arange(len(self.keys)), np.full(self.rows.distinct, len(self.keys))
        np.minimum.at(first, self.keys, places)
        return first[self.keys] != places

    @property
    def is_right(self) -> bool:
        """Every sample once, and in order if there is one."""
        whole = self.decided and len(self.entries) == self.rows.distinct
        if not whole or self.pattern == "dataset":
            return whole
        return not self.rows.has_order and np.bincount(self.keys).max() == 1

    @property
    def merit(self) -> tuple[bool, ...]:
        whole = len(self.entries) >= self.rows.distinct
        return self.is_right, self.decided, whole or self.pattern == "share", self.pattern != "other"


def order_bits(digests: np.ndarray, enough: float) -> float:
    """log2 of the number of distinct orders of these rows, or a lower bound that is `enough`."""
    if len(digests) > _HEAD and (bits := order_bits(digests[:_HEAD], enough)) >= enough:
        return bits
    counts = np.unique(digests, return_counts=True)[1]
    return (math.lgamma(len(digests) + 1) - sum(map(math.lgamma, (counts[counts > 1] + 1).tolist()))) / math.log(2)


@derived
def _index_channels(run: Run, rows: Evaluated) -> list[Channel]:
    """A column of plain indices may hold positions in the loader's dataset, or indices of its root."""
    tables = (Values(pl.DataFrame(), numbers.view(np.uint64)) for numbers in (rows.position, rows.sample))
    return [Channel("index", "", 1, table, np.array([0]), np.array([len(rows)])) for table in tables]


def _pairs(run: Run, rows: Evaluated, column: Column) -> list[tuple[str, np.ndarray, Channel]]:
    """Each view of the column and its digests, with each channel that it may equal."""
    offered = channels(run, rows) + (_index_channels(run, rows) if "result-index" in column.views else [])
    return [
        (view, column.views[view][:: channel.each], channel)
        for view, kinds in _SOURCES.items()
        if view in column.views
        for channel in offered
        if channel.kind in kinds and len(column) % channel.each == 0 and len(column) <= channel.each * len(rows)
    ]


def _equals(view: str, digests: np.ndarray, channel: Channel, entries: np.ndarray) -> bool:
    read = first_seen_codes if view == "result-classes" else np.asarray
    if len(entries) != len(digests) or (read(channel.at(entries[:_HEAD])) != digests[:_HEAD]).any():
        return False
    return len(entries) <= _HEAD or np.array_equal(read(channel.digests[entries]), digests)


def _is_decisive(
    rows: Evaluated, digests: np.ndarray, channel: Channel, pattern: Pattern, given_ids: bool, names: int = 0
) -> bool:
    """A column that holds the `names` of so many classes fits under any naming of them."""
    needed = BITS_FOR_RIGHT_ORDER if pattern == "dataset" else BITS_FOR_WRONG_ORDER
    needed += math.ceil(math.lgamma(names + 1) / math.log(2))
    if order_bits(digests, needed) >= needed:
        return True
    # However few they are, rows do not equal ids or a model's raw outputs by chance.
    return (given_ids or channel.kind in ("output", "scored")) and tells_apart(rows, channel)


def _arranged(run: Run, rows: Evaluated, column: Column, rank: int, given_ids: bool) -> Iterator[Match]:
    pairs = _pairs(run, rows, column)
    for size in sorted({len(digests) for _, digests, _ in pairs}, reverse=True):
        for pattern, entries in arrangements(run, rows, rank, size):
            for view, digests, channel in pairs:
                if not _equals(view, digests, channel, entries):
                    continue
                names = int(digests.max()) + 1 if view == "result-classes" else 0
                decided = _is_decisive(rows, digests, channel, pattern, given_ids, names)
                may_be_right = pattern == "dataset" and size == rows.distinct
                is_uncut = view == "result" and size >= FEWEST_ALIKE_ROWS and (size == len(rows) or pattern == "share")
                if decided or may_be_right or is_uncut:
                    yield Match(column, rows, channel, pattern, entries, decided)


def tells_apart(rows: Evaluated, channel: Channel) -> bool:
    """Whether nearly every sample has a value of its own."""
    some = rows.original[:: max(1, rows.distinct // 4096)]
    return len(np.unique(channel.at(some))) >= DISTINCT_SHARE * len(some)


def _decoded(rows: Evaluated, column: Column, digests: np.ndarray, channel: Channel, given_ids: bool) -> Match | None:
    """Look each row up by its digest. Where samples share one, the nth copy is taken for the nth of them."""
    if channel.each > 1 or channel.kind == "sent-rows" or not tells_apart(rows, channel):
        return None
    if digests[0] not in channel.digests:
        return None
    nth = pl.int_range(pl.len()).over("digest")
    known = pl.DataFrame({"digest": channel.digests, "padding": rows.is_padding, "key": rows.key})
    known = known.with_row_index("entry").sort("padding", "key").select("digest", "entry", nth=nth)
    found = (
        pl.DataFrame({"digest": digests})
        .with_columns(nth=nth)
        .join(known.group_by("digest").len(), "digest", "left", maintain_order="left")
        .with_columns(pl.col("nth") % pl.col("len"))
        .join(known, ["digest", "nth"], "left", maintain_order="left")["entry"]
    )
    if found.has_nulls() or not _is_decisive(rows, digests, channel, "other", given_ids):
        return None
    return Match(column, rows, channel, "other", found.to_numpy().astype(np.int64))


def match_column(run: Run, rows: Evaluated, column: Column, rank: int, given_ids: bool = False) -> Match | None:
    """The most innocent reading of a column. `given_ids`: the user says that it holds ids."""
    best = None
    for match in _arranged(run, rows, column, rank, given_ids):
        # A column that may be right is never called wrong.
        if match.decided and (best is None or best.pattern != "dataset" or match.pattern == "dataset"):
            return match
        best = best or match
    for _, digests, channel in _pairs(run, rows, column):
        # Only a model's raw outputs can overrule classes that fit the dataset's order.
        if best and best.pattern == "dataset" and channel.kind not in ("output", "scored"):
            continue
        found = _decoded(rows, column, digests, channel, given_ids)
        # No merge repeats a row that was computed once: that is resampling, or a column of other integers.
        if found and (given_ids or (np.bincount(found.keys, minlength=rows.distinct) <= rows.copies).all()):
            return found
    return best


def match_beside(run: Run, lead: Match, column: Column) -> Match | None:
    """The column, if its rows are in the order of another column's."""
    for view, digests, channel in _pairs(run, lead.rows, column):
        if _equals(view, digests, channel, lead.entries):
            return Match(column, lead.rows, channel, lead.pattern, lead.entries, lead.decided)
    return None


def first_misplaced(match: Match) -> int | None:
    """Repeats and gaps, which have their own rules, are passed over."""
    if match.pattern == "dataset" or (np.diff(match.keys) > 0).all():
        return None
    firsts = np.flatnonzero(~match.is_repeat)
    wrong = match.keys[firsts] != np.sort(match.keys[firsts])
    return int(firsts[wrong.argmax()]) if wrong.any() else None

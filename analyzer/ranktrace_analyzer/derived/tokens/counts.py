"""The totals of some rows of tokens. Those of two sets of rows merge, in any order, into those of both."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.tokens.signs import Block, Sign
from ranktrace_analyzer.derived.tokens.vocabulary import STOP


@dataclass
class Counts:
    rows: int = 0
    labelled_rows: int = 0
    stale_rows: int = 0  # delivered before the loss showed its ignore value, so that only their totals are known
    unread_rows: int = 0  # past the token cap
    unplaced_rows: int = 0  # of no known sample
    packs: int = 0  # rows of several segments
    known_padding: int = 0  # rows whose padding, if any, could be told from their tokens
    opened: int = 0  # rows that begin with BOS
    closed: int = 0  # labelled rows that end in a stop token
    prompted: int = 0  # rows that have targets, and not from their start

    tokens: int = 0
    labelled_tokens: int = 0  # in labelled rows
    targets: int = 0
    padding: int = 0
    padding_labels: int = 0
    stops: int = 0  # a run of them counts once
    foreign_blocks: int = 0  # that hold ids which the tokenizer lacks

    segments: int = 0
    conversations: int = 0
    turns: int = 0
    trained_replies: int = 0
    trained_stops: int = 0  # that close a reply

    role_tokens: Counter[int] = field(default_factory=Counter)
    role_targets: Counter[int] = field(default_factory=Counter)
    boundaries: Counter[str] = field(default_factory=Counter)  # by the kind of pack boundary
    inner_boundaries: Counter[str] = field(default_factory=Counter)  # those that begin no row
    signs: Counter[Sign] = field(default_factory=Counter)  # ranges

    longest_segment: int = 0
    most_padding: int = 0  # of one row
    most_padding_labels: int = 0

    def merge(self, other: Counts) -> None:
        for name, own in vars(self).items():
            is_extreme = name.startswith(("longest", "most"))
            setattr(self, name, max(own, getattr(other, name)) if is_extreme else own + getattr(other, name))


def _total(values: np.ndarray) -> int:
    return int(values.sum(dtype=np.int64))


def count_block(block: Block) -> Counts:
    """All but the signs."""
    rows, turns, marks = block.rows, block.turns, block.rows.landmarks
    lengths, segments = rows.end - rows.start, rows.segment_end - rows.segment_start
    labelled, padding = rows.column("label_kind") > 0, rows.column("padding")
    padding_labels = rows.column("padding_labels")
    stopped = turns.closed & rows.is_trained(turns.end)
    counts = Counts(
        rows=len(lengths),
        labelled_rows=_total(labelled),
        stale_rows=_total(rows.stale),
        unread_rows=0 if rows.has_tokens else len(lengths),
        unplaced_rows=_total(rows.column("slot") < 0),
        packs=_total(np.bincount(rows.segment_row) > 1) if rows.marks else 0,
        known_padding=_total(~rows.unmasked | (rows.end < rows.offsets[1:])),
        opened=_total(marks.at(rows.start) == rows.vocabulary.bos),
        closed=_total((marks.are(rows.end - 1, STOP) | rows.ends_in_label)[labelled]),
        prompted=_total((rows.targets > 0) & ~rows.is_trained(rows.start + 1)),
        tokens=_total(lengths),
        labelled_tokens=_total(lengths[labelled]),
        targets=_total(rows.targets),
        padding=_total(padding) + int(rows.offsets[-1]) - _total(lengths),
        padding_labels=_total(padding_labels[rows.labelled]),
        stops=_total(np.diff(marks.where(STOP), prepend=-2) > 1),
        foreign_blocks=int(rows.holds_foreign_ids),
        segments=_total(segments > 1),
        conversations=_total(turns.roles_present[0]),
        turns=len(turns),
        trained_replies=_total(turns.trained[turns.replies] > 0),
        trained_stops=_total(stopped[turns.replies]),
        longest_segment=int(segments.max(initial=0)),
        most_padding=int(padding.max(initial=0)),
        most_padding_labels=int(padding_labels.max(initial=0)),
    )
    # A terminator counts with its turn.
    for by_role, own in (
        (counts.role_tokens, turns.end - turns.body + turns.closed),
        (counts.role_targets, turns.trained + stopped),
    ):
        by_role.update(dict(enumerate(map(int, np.bincount(turns.role, own)))))
    if rows.marks:
        # A collator's joined samples are listed apart, and share a row of the batch.
        place = pl.struct("rank", "pass_id", "batch", "row", "side")
        batch_rows = len(rows.frame.filter(pl.col("length") > 0).select(place.rle()))
        for name, starts in rows.marks.items():
            counts.boundaries[name], counts.inner_boundaries[name] = len(starts), len(starts) - batch_rows
    return counts

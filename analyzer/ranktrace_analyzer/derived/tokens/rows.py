"""A block of rows laid end to end: where each one's padding, segments and targets lie."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from ranktrace.format.arrow import Lists, offsets_of
from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.tokens.columns import lists_of, owners
from ranktrace_analyzer.derived.tokens.conventions import Labelling
from ranktrace_analyzer.derived.tokens.landmarks import Landmarks
from ranktrace_analyzer.derived.tokens.vocabulary import SPECIAL, STOP, Vocabulary

MARKS = ("position_starts", "segment_starts", "cu_starts")
LONG_TAIL = 8  # repeats of an ordinary token that are taken for padding, where they are not trained


def distinct(positions: np.ndarray) -> np.ndarray:
    ordered = np.sort(positions)
    return ordered[np.diff(ordered, prepend=-1) != 0]


def count_between(positions: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return positions.searchsorted(ends) - positions.searchsorted(starts)


class Rows:
    """Every position counts from the start of the first row. Either all the rows have their tokens, or none has."""

    def __init__(self, frame: pl.DataFrame, vocabulary: Vocabulary, labelling: Labelling) -> None:
        self.frame, self.vocabulary, self.labelling = frame, vocabulary, labelling
        self.has_tokens = not frame["tokens"].null_count()
        tokens = lists_of(frame["tokens"])
        if not self.has_tokens:
            tokens = Lists(offsets_of(self.column("length").clip(0)), tokens.values)
        self.landmarks = Landmarks(tokens, vocabulary)
        self.offsets, self.start = tokens.offsets, tokens.offsets[:-1]
        self.shifted = labelling.convention == "pre-shifted"
        # Labels that were recorded before the loss showed its ignore value still count it.
        self.stale = (
            np.zeros(len(frame), bool) if labelling.ignore is None else self.column("ignore") != labelling.ignore
        )
        self.labelled = (self.column("label_kind") > 0) & ~self.stale
        self.unmasked = frame["padding"].is_null().to_numpy()
        self._mark_names = [name for name in MARKS if frame[name].null_count() < len(frame)]
        self.decoder = self.column("side") == DECODER

    def column(self, name: str) -> np.ndarray:
        """A column of numbers, with 0 for null."""
        column = self.frame[name]
        if column.null_count() == len(column):
            return np.zeros(len(column), np.int32)
        return (column.fill_null(0) if column.null_count() else column).to_numpy()

    @cached_property
    def holds_foreign_ids(self) -> bool:
        """Whether some id is past the tokenizer's."""
        size = self.vocabulary.size
        return size is not None and bool(self.landmarks.tokens.max(initial=0) >= size or self.frame["foreign"].any())

    def _placed(self, name: str, shift: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The positions in a list column, and the row of each."""
        offsets, values = lists_of(self.frame[name])
        row = owners(offsets)
        return np.minimum(self.start.take(row) + (np.maximum(values, 0) + shift), self.offsets[1:].take(row)), row

    @cached_property
    def spans(self) -> np.ndarray:
        """Start and end, in turn, of each run of tokens that the labels ask to be predicted."""
        return self._placed("labelled", self.shifted)[0]

    @cached_property
    def _running(self) -> tuple[np.ndarray, np.ndarray]:
        edges = np.concatenate([[0], self.spans, self.offsets[-1:] + 1]).astype(np.float64)
        steps = np.diff(edges, prepend=0)
        steps[1::2] = 0
        return edges, np.cumsum(steps)

    def trained_before(self, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, *self._running)

    def trained_between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.trained_before(ends) - self.trained_before(starts)

    def is_trained(self, positions: np.ndarray) -> np.ndarray:
        # Halfway through a token, the running count is not whole if the token adds to it.
        counts = self.trained_before(positions + 0.5)
        return counts != np.floor(counts)

    @cached_property
    def ends_in_label(self) -> np.ndarray:
        """Whether a row's last label is a stop token that lies beyond its inputs."""
        if not self.shifted:
            return np.zeros(len(self.start), bool)
        return self.labelled & (self.vocabulary.kinds(self.column("last_label")) & STOP != 0)

    @cached_property
    def end(self) -> np.ndarray:
        """Where each row ends, before a tail of one untrained token that no mask called padding."""
        end = self.offsets[1:].copy()
        own = np.flatnonzero((self.unmasked | bool(self._mark_names)) & (self.column("constant_tail") > 1))
        if len(own):
            tail = np.maximum(end[own] - self.column("constant_tail")[own], self.start[own])
            # Where pad is EOS, the first of them may be the sample's own.
            tail += self.landmarks.are(tail, STOP) | self.is_trained(tail)
            # A word may repeat too. Padding is a special token, or a segment of its own, or else long.
            is_padding = self.column("constant_tail")[own] >= LONG_TAIL
            if placed := [self._placed(name)[0] for name in self._mark_names]:
                is_padding = count_between(np.sort(np.concatenate(placed)), tail, end[own]) > 0
            is_padding |= self.landmarks.are(end[own] - 1, SPECIAL)
            is_padding &= (self.trained_between(tail, end[own]) == 0) | self.stale[own]
            end[own[is_padding]] = tail[is_padding]
        return end

    @cached_property
    def marks(self) -> dict[str, np.ndarray]:
        """Where each kind of pack boundary in the batch starts a segment, repeats included."""
        found = {}
        for name in self._mark_names:
            places, row = self._placed(name)
            found[name] = places[places < self.end[row]]
            # A batch whose rows each hold one sample may have no such marks.
            if self.frame[name].null_count():
                unmarked = self.frame[name].is_null().to_numpy() & (self.end > self.start)
                found[name] = np.sort(np.concatenate([found[name], self.start[unmarked]]))
        return found

    @cached_property
    def segment_start(self) -> np.ndarray:
        """Each row begins with a segment, unless it is empty."""
        marks, firsts = self.marks, self.start[self.end > self.start]
        if not marks:
            return firsts
        inner = marks.get("cu_starts", next(iter(marks.values())))
        if "cu_starts" not in marks and len(marks) == 2:  # segment ids may be token types
            inner = inner[count_between(marks["segment_starts"], inner, inner + 1) > 0]
        return distinct(np.concatenate([firsts, inner]))

    @cached_property
    def segment_row(self) -> np.ndarray:
        return self.landmarks.row_of(self.segment_start) if self.marks else np.flatnonzero(self.end > self.start)

    @cached_property
    def segment_end(self) -> np.ndarray:
        return np.minimum(np.append(self.segment_start, self.offsets[-1])[1:], self.end[self.segment_row])

    @cached_property
    def is_last(self) -> np.ndarray:
        """Whether each segment ends its row."""
        return self.segment_end == self.end[self.segment_row]

    @cached_property
    def segment_targets(self) -> np.ndarray:
        # Nothing predicts the first token that a causal model sees.
        targets = self.trained_between(self.segment_start + self.labelling.causal, self.segment_end)
        if self.shifted:
            targets += self.is_last & (self.column("last_label") != -1)[self.segment_row]
        return targets.astype(np.int64)

    @cached_property
    def targets(self) -> np.ndarray:
        """Of each row."""
        counted = np.bincount(self.segment_row, self.segment_targets, len(self.start)).astype(np.int64)
        return np.where(self.stale, self.column("next" if self.shifted else "same"), counted)


def rows_of(frame: pl.DataFrame, vocabulary: Vocabulary, labelling: Labelling) -> Iterator[Rows]:
    """One `Rows`, or two where the token cap was reached inside the block."""
    mixed = 0 < frame["tokens"].null_count() < len(frame)
    missing = pl.col("tokens").is_null()
    for part in (frame.filter(~missing), frame.filter(missing)) if mixed else (frame,):
        yield Rows(part, vocabulary, labelling)

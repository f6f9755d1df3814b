"""A sign is something that a row of tokens may show, at some range of it. A detector finds signs; a rule judges them.

A rule declares its signs and its `@detector` in its own file. The scan runs every detector on every block.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.tokens.consumers import Consumer
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.turns import Turns

SIGNS_A_WORD = 32


class Sign:
    """It is a bit in one of the columns `signs0`, `signs1` and so on, of which there are as many as needed.

    Another process may load the rules in another order, and number the bits otherwise. So a sign is known by the module
    that made it, and by its place among that module's.
    """

    def __init__(self) -> None:
        word, place = divmod(len(SIGNS), SIGNS_A_WORD)
        self.column, self.bit = f"signs{word}", 1 << place
        module = sys._getframemodulename(1)
        self._name: tuple[str | None, int] = module, sum(other._name[0] == module for other in SIGNS)
        SIGNS.append(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sign) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)


SIGNS: list[Sign] = []


class Marks(NamedTuple):
    """The ranges that show a sign, in ascending order."""

    sign: Sign
    starts: np.ndarray
    ends: np.ndarray
    rows: np.ndarray | None = None  # the row of each, where it may be an empty one


Found = Iterator[Marks]


class Block:
    """What a detector is given: some rows of one loader."""

    def __init__(self, rows: Rows, consumer: Consumer) -> None:
        self.rows, self.turns, self.consumer = rows, Turns(rows), consumer

    @property
    def has_replies(self) -> bool:
        """Whether its turns are trained by next-token prediction."""
        return self.rows.labelling.causal and len(self.turns) > 0

    @cached_property
    def trained_replies(self) -> np.ndarray:
        """Which turns they are."""
        replies = self.turns.replies
        is_trained = (self.turns.trained[replies] > 0) & self.rows.labelled[self.turns.row[replies]]
        return replies[is_trained]

    @cached_property
    def trained_texts(self) -> np.ndarray:
        """Which segments have targets and no turns: plain documents, completions and a decoder's labels."""
        rows = self.rows
        if not rows.has_tokens or not rows.labelling.generative:
            return np.zeros(0, np.intp)
        return np.flatnonzero(
            ~self.turns.roles_present[0] & rows.labelled[rows.segment_row] & (rows.segment_targets > 0)
        )

    @cached_property
    def untrained_segments(self) -> np.ndarray:
        """For each segment, whether it has labels and no target. Nothing could predict a segment of one token."""
        rows = self.rows
        return (
            (rows.segment_targets == 0) & rows.labelled[rows.segment_row] & (rows.segment_end - rows.segment_start > 1)
        )


Detector = Callable[[Block], Found]
DETECTORS: list[Detector] = []


def detector(find: Detector) -> Detector:
    DETECTORS.append(find)
    return find


def find_signs(block: Block, detectors: Sequence[Detector] = DETECTORS) -> Found:
    """A sign may come more than once."""
    return (marks for find in detectors for marks in find(block) if len(marks.starts))


def shows(*signs: Sign) -> pl.Expr:
    """Whether a row of `Scan.rows` shows any of these signs."""
    bits: dict[str, int] = {}
    for sign in signs:
        bits[sign.column] = bits.get(sign.column, 0) | sign.bit
    if not bits:
        return pl.lit(False)
    return pl.any_horizontal((pl.col(column) & pl.lit(own, pl.UInt32)) != 0 for column, own in bits.items())


def at_segments(sign: Sign, rows: Rows, chosen: np.ndarray) -> Marks:
    return Marks(sign, rows.segment_start[chosen], rows.segment_end[chosen])


def at_tokens(sign: Sign, positions: np.ndarray) -> Marks:
    return Marks(sign, positions, positions + 1)


def at_rows(sign: Sign, rows: Rows, flags: np.ndarray) -> Marks:
    """For a sign that lies in a row's counts, and at no place. It marks the row's end."""
    chosen = np.flatnonzero(flags)
    return Marks(sign, np.maximum(rows.end[chosen] - 1, rows.start[chosen]), rows.end[chosen], chosen)

"""Finds the tokens that give a row its structure. The rules read no others, and a default bundle keeps no others."""

import functools
from typing import NamedTuple

import numpy as np

from ranktrace.format.arrow import Lists
from ranktrace.format.tables import BLANK
from ranktrace_analyzer.derived.tokens.vocabulary import ANCHOR, ENDS_TURN, SPACE, SPECIAL, Vocabulary
from ranktrace_analyzer.findings.roles import UNKNOWN

LONGEST_NAME = 4  # tokens in the name of an unknown role
_LONGEST_LEAD = 8  # template tokens between a header and the turn's first word
_PIECE = 2**16  # tokens that are looked up at once, so that they stay in the processor's cache


class Headers(NamedTuple):
    start: np.ndarray
    end: np.ndarray
    role: np.ndarray


def spread(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Every position of some short ranges."""
    sizes = ends - starts
    return np.repeat(ends - np.cumsum(sizes), sizes) + np.arange(sizes.sum())


class Landmarks:
    """Rows of tokens laid end to end. Every position here counts from the start of the first row."""

    def __init__(self, rows: Lists, vocabulary: Vocabulary) -> None:
        self.offsets, self.tokens, self.vocabulary = rows.offsets, rows.values, vocabulary
        self._trusted: np.ndarray | None = None
        if vocabulary.size is None:
            # A model's special ids may be defaults that mean letters here, so only the edges of a row are read.
            edges = np.stack([rows.offsets[:-1], rows.offsets[:-1] + 1, rows.offsets[1:] - 1], 1)
            edges = edges[np.diff(rows.offsets) > 2].ravel() if len(self.tokens) else edges[:0, 0]
            self._found = self._trusted = edges[vocabulary.kinds(self.tokens[edges]) != 0]
        else:
            pieces = [
                np.flatnonzero(vocabulary.kinds(self.tokens[at : at + _PIECE]) & (SPECIAL | ANCHOR) != 0) + at
                for at in range(0, len(self.tokens), _PIECE)
            ]
            self._found = np.concatenate([np.zeros(0, np.intp), *pieces])
        self._ids = self.tokens[self._found]
        self._kinds = vocabulary.kinds(self._ids)
        self._of_kinds: dict[int, np.ndarray] = {}

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The tokens at some positions, to compare with special ids."""
        if not len(self._found):
            return np.full(len(positions), BLANK)
        tokens = self.tokens.take(positions, mode="clip")
        if self._trusted is None:
            return tokens
        return np.where(
            self._trusted.take(self._trusted.searchsorted(positions), mode="clip") == positions, tokens, BLANK
        )

    def are(self, positions: np.ndarray, bits: int) -> np.ndarray:
        return self.vocabulary.kinds(self.at(positions)) & bits != 0

    def where(self, bits: int) -> np.ndarray:
        """The positions of special tokens of some kinds."""
        if bits not in self._of_kinds:
            self._of_kinds[bits] = self._found[self._kinds & bits != 0]
        return self._of_kinds[bits]

    def where_id(self, token: int | None) -> np.ndarray:
        return self._found[:0] if token is None else self._found[self._ids == token]

    @functools.cached_property
    def placeholders(self) -> np.ndarray:
        """The positions of the ids that stand for an image or a sound."""
        ids = self.vocabulary.placeholders
        return np.flatnonzero(np.isin(self.tokens, ids)) if ids else self._found[:0]

    def row_of(self, positions: np.ndarray) -> np.ndarray:
        """For positions in ascending order."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(positions.searchsorted(self.offsets)))

    @functools.cached_property
    def headers(self) -> Headers:
        """Role headers, in order. Where two overlap, the first and then the longest wins."""
        found = [self._matches(anchor) for anchor in {each.ids[each.anchor] for each in self.vocabulary.markers}]
        found = [each for each in found if len(each.start)]
        if len(found) == 1 and (found[0].start[1:] >= found[0].end[:-1]).all():
            return found[0]
        start, end, role = (np.concatenate(parts) for parts in zip(Headers(*[self._found[:0]] * 3), *found))
        order = np.argsort(start * 32 - (end - start), kind="stable")
        start, end, role = start[order], end[order], role[order]
        kept = start >= np.append(0, np.maximum.accumulate(end)[:-1])[: len(start)]
        return Headers(start[kept], end[kept], role[kept])

    def _matches(self, anchor: int) -> Headers:
        places = self.where_id(anchor)
        if not len(places):
            return Headers(places, places, places)
        row = self.row_of(places)
        first, last = self.offsets[row], self.offsets[row + 1]
        markers = [marker for marker in self.vocabulary.markers if marker.ids[marker.anchor] == anchor]
        beside = functools.cache(lambda distance: self.tokens.take(places + distance, mode="clip"))
        before, after, role = np.zeros((3, len(places)), np.int8)
        for marker in reversed(markers):  # so that a longer one replaces a shorter
            others = [(at - marker.anchor, token) for at, token in enumerate(marker.ids) if at != marker.anchor]
            hits = np.flatnonzero(beside(others[0][0]) == others[0][1]) if others else np.arange(len(places))
            for distance, token in others[1:]:
                hits = hits[self.tokens.take(places[hits] + distance, mode="clip") == token]
            own, rest = places[hits], len(marker.ids) - marker.anchor
            hits = hits[(own - marker.anchor >= first[hits]) & (own + rest <= last[hits])]
            before[hits], after[hits], role[hits] = marker.anchor, rest, marker.role
        if self.vocabulary.frame[:1] == (anchor,) and not role.all():
            unknown = np.flatnonzero(role == 0)
            after[unknown] = self._unknown_names(places, unknown, first, last)
            role[unknown] = UNKNOWN * (after[unknown] > 0)
        if role.all():
            return Headers(places - before, places + after, role)
        return Headers(*(values[role > 0] for values in (places - before, places + after, role)))

    def _unknown_names(self, openers: np.ndarray, own: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """The length of each header that frames a name of no known role; 0 where there is no such header."""
        closer, places = self.vocabulary.frame[1], openers[own]
        sizes, is_open = np.zeros(len(own), np.int8), ~self.are(places + 1, SPECIAL | SPACE)
        for distance in range(2, LONGEST_NAME + 2):
            is_open &= places + distance < last[own]
            sizes[is_open & (self.at(places + distance) == closer)] = distance + 1
            is_open &= ~self.are(places + distance, SPECIAL | SPACE) & (sizes == 0)
        if closer in self.vocabulary.special:
            return sizes
        # The opener may also be BOS, before a document's short first line. A turn has another turn beside it.
        joined = (openers - 2 >= first) & self.are(openers - 2, ENDS_TURN) & self.are(openers - 1, SPACE)
        return sizes * (joined | np.append(joined[1:] & (first[1:] == first[:-1]), False))[own]

    def skip(self, positions: np.ndarray, limits: np.ndarray, bits: int) -> np.ndarray:
        """Move past the template's tokens that follow a header, but not past `limits`."""
        moved = positions + (self.are(positions, bits) & (positions < limits))
        going = np.flatnonzero(self.are(moved, bits) & (moved < limits))
        for _ in range(_LONGEST_LEAD - 1):
            moved[going] += 1
            going = going[self.are(moved[going], bits) & (moved[going] < limits[going])]
        return moved

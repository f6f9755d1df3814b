"""Signs in how a row is built: its pack boundaries, special tokens and order of turns."""

import numpy as np

from ranktrace_analyzer.derived.tokens.roles import ASSISTANT, TOOL, UNKNOWN, USER
from ranktrace_analyzer.derived.tokens.rows import Rows, count_between, distinct
from ranktrace_analyzer.derived.tokens.signs import DISAGREEMENTS, Found, Sign, at_segments, at_tokens
from ranktrace_analyzer.derived.tokens.turns import Turns


def _packs(rows: Rows) -> Found:
    for sign, names in DISAGREEMENTS.items():
        if set(names) <= rows.marks.keys():
            one, other = (distinct(rows.marks[name]) for name in names)
            yield at_tokens(sign, one[:0] if np.array_equal(one, other) else np.setxor1d(one, other, True))
    if (starts := rows.marks.get("cu_starts")) is not None:
        yield at_tokens(Sign.EMPTY_SEGMENT, starts[1:][starts[1:] == starts[:-1]])
    yield at_segments(rows, Sign.PACKED, ~rows.is_last)


def _doubles(rows: Rows, turns: Turns) -> Found:
    marks, vocabulary = rows.landmarks, rows.vocabulary
    if vocabulary.bos not in (None, vocabulary.eos, vocabulary.pad):
        starts = rows.segment_start[rows.segment_end - rows.segment_start > 2]
        starts = starts[(marks.at(starts) == vocabulary.bos) & (marks.at(starts + 1) == vocabulary.bos)]
        yield Sign.TWO_STARTS, starts, starts + 2
    own = turns.replies[turns.closed[turns.replies]]
    stops = turns.end[own]
    twice = (marks.at(stops) == marks.at(stops + 1)) & (stops + 1 < turns.limit[own])
    stops, limits = stops[twice], turns.limit[own[twice]]
    # More than two are padding, and a token that also begins samples may be beginning the next.
    stops = stops[
        (marks.at(stops) != vocabulary.bos) & ((marks.at(stops + 2) != marks.at(stops)) | (stops + 2 == limits))
    ]
    yield Sign.TWO_STOPS, stops, stops + 2


def _roles(rows: Rows, turns: Turns) -> Found:
    marks, vocabulary, role = rows.landmarks, rows.vocabulary, turns.role
    unknown = role == UNKNOWN
    yield Sign.UNKNOWN_ROLE, turns.header[unknown], turns.name_end[unknown]
    present = turns.roles_present
    yield at_segments(
        rows, Sign.STARTS_INSIDE_TURN, ~turns.starts_whole & (rows.segment_start == rows.start[rows.segment_row])
    )
    yield at_tokens(Sign.ENDS_INSIDE_TURN, turns.limit[turns.is_last & ~turns.closed & (role != ASSISTANT)] - 1)
    unanswered = (
        turns.starts_whole & ~present[ASSISTANT] & ~present[UNKNOWN] & (rows.column("label_kind") > 0)[rows.segment_row]
    )
    yield at_tokens(Sign.NO_REPLY, rows.segment_end[unanswered] - 1)

    again = np.flatnonzero((role[1:] == role[:-1]) & (turns.segment[1:] == turns.segment[:-1])) + 1
    if not len(again):
        return
    # In a plain concatenation, BOS or an EOS that closes no turn lies between two conversations.
    between = (turns.body[again - 1], turns.header[again])
    same = count_between(marks.where_id(vocabulary.bos), *between) == 0
    if vocabulary.eos != vocabulary.terminator and vocabulary.has_special_headers:
        same &= count_between(marks.where_id(vocabulary.eos), *between) == 0
    calls = count_between(marks.where_id(vocabulary.call), turns.body[again - 1], turns.limit[again]) > 0
    calls |= np.append(role, 0)[again + 1] == TOOL
    for sign, chosen in (
        (Sign.USER_REPEATS, role[again] == USER),
        (Sign.REPLY_REPEATS, (role[again] == ASSISTANT) & ~calls),
    ):
        yield sign, turns.header[again[same & chosen]], turns.name_end[again[same & chosen]]


def structure_signs(rows: Rows, turns: Turns) -> Found:
    yield from _packs(rows)
    if rows.has_tokens:
        yield from _doubles(rows, turns)
    if rows.has_tokens and rows.vocabulary.markers:
        yield from _roles(rows, turns)

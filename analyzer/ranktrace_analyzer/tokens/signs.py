"""The signs of a fault that one row can show, each as ranges of tokens. The rules judge what they mean."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ranktrace_analyzer.tokens.roles import ASSISTANT, TOOL, UNKNOWN, USER
from ranktrace_analyzer.tokens.rows import Rows, count_between, distinct
from ranktrace_analyzer.tokens.turns import Turns
from ranktrace_analyzer.tokens.vocabulary import SPACE, SPECIAL, STOP


class Sign(IntEnum):
    """The number of a bit."""

    NO_TARGET = 0  # in a row that is one segment, or in a segment between two others
    NO_TARGET_AT_EDGE = 1  # in the first or last segment of a pack, which packing may have cut
    NO_TARGET_IN_DOCUMENT = 2  # between two EOS of a row with no pack boundaries
    REPLY_MISSED = 3  # a segment with no target has a reply
    NO_REPLY = 4
    OPEN_REPLY = 5  # a segment ends inside a trained reply
    OPEN_TEXT = 6  # a segment with no turns ends in a trained token that is no stop token
    OPEN_COMPLETION = 7  # and it began with a masked prompt
    STOP_MASKED = 8
    PADDING_TRAINED = 9
    TWO_STARTS = 10
    TWO_STOPS = 11
    PROMPT_TRAINED = 12  # while another prompt, or a reply, is masked
    PROMPT_AFTER_MASK = 13  # trained, while only the template before it is masked
    LATE_START = 14
    USER_REPEATS = 15
    REPLY_REPEATS = 16
    UNKNOWN_ROLE = 17
    PAST_EMBEDDING = 18
    PAST_OUTPUTS = 19
    NEGATIVE_LABEL = 20
    POSITIONS_SEGMENTS = 21  # these two kinds of pack boundary disagree
    POSITIONS_CU = 22
    SEGMENTS_CU = 23
    OVERFLOW = 24
    EMPTY_SEGMENT = 25
    STARTS_INSIDE_TURN = 26
    ENDS_INSIDE_TURN = 27
    PACKED = 28


Found = Iterator[tuple[Sign, np.ndarray, np.ndarray]]

DISAGREEMENTS = {
    Sign.POSITIONS_SEGMENTS: ("position_starts", "segment_starts"),
    Sign.POSITIONS_CU: ("position_starts", "cu_starts"),
    Sign.SEGMENTS_CU: ("segment_starts", "cu_starts"),
}


def _segments(rows: Rows, sign: Sign, chosen: np.ndarray) -> tuple[Sign, np.ndarray, np.ndarray]:
    return sign, rows.segment_start[chosen], rows.segment_end[chosen]


def _tokens(sign: Sign, positions: np.ndarray) -> tuple[Sign, np.ndarray, np.ndarray]:
    return sign, positions, positions + 1


def _packs(rows: Rows) -> Found:
    for sign, names in DISAGREEMENTS.items():
        if set(names) <= rows.marks.keys():
            one, other = (distinct(rows.marks[name]) for name in names)
            yield _tokens(sign, one[:0] if np.array_equal(one, other) else np.setxor1d(one, other, True))
    if (starts := rows.marks.get("cu_starts")) is not None:
        yield _tokens(Sign.EMPTY_SEGMENT, starts[1:][starts[1:] == starts[:-1]])
    yield _segments(rows, Sign.PACKED, ~rows.is_last)


def documents(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The text between two EOS of a row that has no other pack boundaries, where EOS does not close turns."""
    ends = rows.landmarks.where_id(rows.vocabulary.eos)
    if rows.marks or rows.vocabulary.markers or rows.vocabulary.size is None:
        return ends[:0], ends[:0]
    row = rows.landmarks.row_of(ends)
    inner = (row[1:] == row[:-1]) & (np.diff(ends) > 2) & rows.labelled[row[1:]]
    return ends[:-1][inner] + 1, ends[1:][inner] + 1


def _targets(rows: Rows, turns: Turns) -> Found:
    row = rows.segment_row
    bare = (rows.segment_targets == 0) & rows.labelled[row] & (rows.segment_end - rows.segment_start > 1)
    if bare.any():
        at_edge = (rows.is_last | (rows.segment_start == rows.start[row])) & (rows.targets[row] > 0)
        yield _segments(rows, Sign.NO_TARGET, bare & ~at_edge)
        yield _segments(rows, Sign.NO_TARGET_AT_EDGE, bare & at_edge)
        missed = turns.replies[bare[turns.segment[turns.replies]]]
        missed = missed[turns.end[missed] > turns.body[missed]]
        yield Sign.REPLY_MISSED, turns.body[missed], turns.end[missed]
    starts, ends = documents(rows)
    bare = rows.trained_between(starts, ends) == 0
    yield Sign.NO_TARGET_IN_DOCUMENT, starts[bare], ends[bare]


def _replies(rows: Rows, turns: Turns) -> Found:
    marks, vocabulary = rows.landmarks, rows.vocabulary
    own = turns.replies[(turns.trained[turns.replies] > 0) & rows.labelled[turns.row[turns.replies]]]
    stop, closed, is_last = turns.end[own], turns.closed[own], turns.is_last[own]
    has_stop = closed
    if not closed.all():
        if vocabulary.terminator is None:  # the next header stops a reply
            by_header = ~closed & ~is_last & marks.are(turns.limit[own], SPECIAL)
            stop, has_stop = np.where(by_header, turns.limit[own], stop), closed | by_header
        beyond = rows.ends_in_label[turns.row[own]] & rows.is_last[turns.segment[own]]
        unclosed = own[~closed & is_last & ~beyond]
        yield Sign.OPEN_REPLY, turns.end[unclosed] - 1, turns.end[unclosed]
    yield _tokens(Sign.STOP_MASKED, stop[has_stop & ~rows.is_trained(stop)])

    late = own[~rows.is_trained(turns.body[own])]
    words = turns.words(late)
    words = words[
        (words < turns.end[late]) & ~rows.is_trained(words) & (rows.trained_between(words, turns.end[late]) > 0)
    ]
    begins = rows.spans[rows.spans.searchsorted(words, "right")]
    # A masked reasoning block ends with a special token, and perhaps a space.
    after_block = marks.are(begins - 1, SPECIAL) | marks.are(begins - 2, SPECIAL) & marks.are(begins - 1, SPACE)
    after_block |= marks.are(begins - 3, SPECIAL) & marks.are(begins - 2, SPACE) | marks.are(begins, SPECIAL)
    yield Sign.LATE_START, words[~after_block], begins[~after_block]


def _prompts(rows: Rows, turns: Turns) -> Found:
    role = turns.role
    taught = np.flatnonzero(((role == USER) | (role == TOOL)) & (turns.trained > 0))
    taught = taught[rows.labelled[turns.row[taught]]]
    if not len(taught):
        return
    # A masked header tells a masked turn from an image's placeholders at the start of a trained one.
    own = np.flatnonzero(((role == USER) | (role == ASSISTANT)) & (turns.trained < turns.end - turns.body))
    own = own[~rows.is_trained(turns.name_end[own] - 1) & ~rows.is_trained(turns.body[own])]
    own = own[(turns.words(own) < turns.end[own]) & ~rows.is_trained(turns.words(own))]
    partly = turns.segments_with(own)[turns.segment[taught]]
    opening = ~rows.is_trained(rows.segment_start[turns.segment[taught]] + 1)
    for sign, chosen in ((Sign.PROMPT_TRAINED, taught[partly]), (Sign.PROMPT_AFTER_MASK, taught[~partly & opening])):
        first = np.where(rows.is_trained(turns.body[chosen]), turns.body[chosen], _next_edge(rows, turns.body[chosen]))
        yield sign, first, np.minimum(_next_edge(rows, first), turns.end[chosen])


def _next_edge(rows: Rows, positions: np.ndarray) -> np.ndarray:
    return rows.spans.take(rows.spans.searchsorted(positions, "right"), mode="clip")


def _texts(rows: Rows, turns: Turns) -> Found:
    """Segments with no turns: plain documents, completions and a decoder's labels."""
    plain = ~turns.roles_present[0] & rows.labelled[rows.segment_row] & (rows.segment_targets > 0)
    if not plain.any():
        return
    marks, start, end = rows.landmarks, rows.segment_start[plain], rows.segment_end[plain]
    stops = marks.where(STOP)
    inside = start.searchsorted(stops) - 1
    own = stops[(inside >= 0) & (stops < end[inside])]
    yield _tokens(Sign.STOP_MASKED, own[~rows.is_trained(own) & rows.is_trained(own - 1) & ~marks.are(own - 1, STOP)])
    beyond = (rows.ends_in_label | (rows.column("padding_labels") > 0))[rows.segment_row[plain]] & rows.is_last[plain]
    is_open = (count_between(stops, np.maximum(end - 2, start), end) == 0) & rows.is_trained(end - 1) & ~beyond
    is_open &= end - start > 1
    yield _tokens(Sign.OPEN_TEXT, end[is_open] - 1)
    alone = count_between(stops, start + 1, end) == 0
    yield _tokens(Sign.OPEN_COMPLETION, end[is_open & alone & ~rows.is_trained(start + 1)] - 1)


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
    yield _segments(
        rows, Sign.STARTS_INSIDE_TURN, ~turns.starts_whole & (rows.segment_start == rows.start[rows.segment_row])
    )
    yield _tokens(Sign.ENDS_INSIDE_TURN, turns.limit[turns.is_last & ~turns.closed & (role != ASSISTANT)] - 1)
    unanswered = (
        turns.starts_whole & ~present[ASSISTANT] & ~present[UNKNOWN] & (rows.column("label_kind") > 0)[rows.segment_row]
    )
    yield _tokens(Sign.NO_REPLY, rows.segment_end[unanswered] - 1)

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


def find_signs(rows: Rows, turns: Turns) -> Found:
    """Each sign with the starts and ends of the ranges that show it. A sign may come more than once."""
    yield from _packs(rows)
    yield from _targets(rows, turns)
    if not rows.has_tokens:
        return
    yield from _doubles(rows, turns)
    if rows.vocabulary.markers:
        yield from _roles(rows, turns)
    if rows.labelling.generative:
        yield from _texts(rows, turns)
    if rows.labelling.causal and len(turns):
        yield from _replies(rows, turns)
        yield from _prompts(rows, turns)

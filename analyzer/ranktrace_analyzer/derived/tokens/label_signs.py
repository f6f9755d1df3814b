"""Signs in what a row trains: its targets, its stop tokens and the edges of its mask."""

import numpy as np

from ranktrace_analyzer.derived.tokens.roles import ASSISTANT, TOOL, USER
from ranktrace_analyzer.derived.tokens.rows import Rows, count_between
from ranktrace_analyzer.derived.tokens.signs import Found, Sign, at_segments, at_tokens
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.derived.tokens.vocabulary import SPACE, SPECIAL, STOP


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
        yield at_segments(rows, Sign.NO_TARGET, bare & ~at_edge)
        yield at_segments(rows, Sign.NO_TARGET_AT_EDGE, bare & at_edge)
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
    yield at_tokens(Sign.STOP_MASKED, stop[has_stop & ~rows.is_trained(stop)])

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
    is_masked = ~rows.is_trained(turns.name_end[own] - 1) & ~rows.is_trained(turns.body[own])
    own = own[is_masked | (role[own] == ASSISTANT) & (turns.trained[own] == 0) & turns.closed[own]]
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
    yield at_tokens(Sign.STOP_MASKED, own[~rows.is_trained(own) & rows.is_trained(own - 1) & ~marks.are(own - 1, STOP)])
    beyond = (rows.ends_in_label | (rows.column("padding_labels") > 0))[rows.segment_row[plain]] & rows.is_last[plain]
    is_open = (count_between(stops, np.maximum(end - 2, start), end) == 0) & rows.is_trained(end - 1) & ~beyond
    is_open &= (end - start > 1) & (marks.at(end - 1) != rows.vocabulary.pad)
    yield at_tokens(Sign.OPEN_TEXT, end[is_open] - 1)
    alone = count_between(stops, start + 1, end) == 0
    yield at_tokens(Sign.OPEN_COMPLETION, end[is_open & alone & ~rows.is_trained(start + 1)] - 1)


def label_signs(rows: Rows, turns: Turns) -> Found:
    yield from _targets(rows, turns)
    if rows.has_tokens and rows.labelling.generative:
        yield from _texts(rows, turns)
    if rows.labelling.causal and len(turns):
        yield from _replies(rows, turns)
        yield from _prompts(rows, turns)

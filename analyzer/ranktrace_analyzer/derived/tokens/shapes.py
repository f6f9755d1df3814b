"""The signs that describe how a row is built and where it ends. Several rules and views read them."""

import numpy as np

from ranktrace_analyzer.derived.tokens.rows import count_between
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, at_rows, at_segments, at_tokens, detector
from ranktrace_analyzer.derived.tokens.vocabulary import STOP
from ranktrace_analyzer.findings.roles import ASSISTANT, TOOL, UNKNOWN, USER

PACKED = Sign()
OVERFLOW = Sign()  # `cu_seqlens` reaches past its end
NO_TARGET = Sign()  # in a row that is one segment, or in a segment between two others
NO_TARGET_AT_EDGE = Sign()  # in the first or last segment of a pack, which packing may have cut
UNKNOWN_ROLE = Sign()
STARTS_INSIDE_TURN = Sign()
ENDS_INSIDE_TURN = Sign()  # one that is no reply
NO_REPLY = Sign()
HEADLESS_REPLY = Sign()  # where training begins in a last question, which is masked until then and ends as a reply does
UNANSWERED_TOOL = Sign()  # a segment ends in a tool's result
OPEN_REPLY = Sign()  # a segment ends inside a trained reply
OPEN_TEXT = Sign()  # a segment with no turns ends in a trained token that is no stop token
OPEN_COMPLETION = Sign()  # and it began with a masked prompt


@detector
def _packs(block: Block) -> Found:
    yield at_segments(PACKED, block.rows, ~block.rows.is_last)
    yield at_rows(OVERFLOW, block.rows, block.rows.column("overflow") > 0)


@detector
def _targets(block: Block) -> Found:
    rows, bare = block.rows, block.untrained_segments
    if bare.any():
        row = rows.segment_row
        at_edge = (rows.is_last | (rows.segment_start == rows.start[row])) & (rows.targets[row] > 0)
        yield at_segments(NO_TARGET, rows, bare & ~at_edge)
        yield at_segments(NO_TARGET_AT_EDGE, rows, bare & at_edge)
    # A row whose labels are all ignored may have no segment to show it.
    has_no_segment = rows.decoder | (rows.stale & (rows.end > rows.start))
    yield at_rows(NO_TARGET, rows, (rows.targets == 0) & (rows.column("label_kind") > 0) & has_no_segment)


@detector
def _turns(block: Block) -> Found:
    rows, turns = block.rows, block.turns
    if not rows.has_tokens or not rows.vocabulary.markers:
        return
    unknown, present = turns.role == UNKNOWN, turns.roles_present
    yield Marks(UNKNOWN_ROLE, turns.header[unknown], turns.name_end[unknown])
    opens_row = rows.segment_start == rows.start[rows.segment_row]
    yield at_segments(STARTS_INSIDE_TURN, rows, opens_row & ~turns.starts_whole)
    yield at_tokens(ENDS_INSIDE_TURN, turns.limit[turns.is_last & ~turns.closed & (turns.role != ASSISTANT)] - 1)
    has_labels = (rows.column("label_kind") > 0)[rows.segment_row]
    unanswered = turns.starts_whole & ~present[ASSISTANT] & ~present[UNKNOWN] & has_labels
    yield at_tokens(NO_REPLY, rows.segment_end[unanswered] - 1)
    if block.has_replies:
        own = block.trained_replies
        own = own[~turns.closed[own] & turns.is_last[own]]
        stops_beyond = rows.ends_in_label[turns.row[own]] & rows.is_last[turns.segment[own]]
        yield at_tokens(OPEN_REPLY, turns.end[own[~stops_beyond]] - 1)


@detector
def _last_turns(block: Block) -> Found:
    rows, turns = block.rows, block.turns
    if not block.has_replies:
        return
    yield at_tokens(UNANSWERED_TOOL, turns.limit[turns.is_last & (turns.role == TOOL)] - 1)
    own = np.flatnonzero(turns.is_last & (turns.role == USER))
    own = own[rows.labelled[turns.row[own]] & ~rows.is_trained(turns.body[own])]
    stops = rows.landmarks.where(STOP)
    stops = np.append(-1, stops[rows.is_trained(stops)])
    last_stop = stops[stops.searchsorted(turns.limit[own]) - 1]
    begins = rows.spans.take(rows.spans.searchsorted(turns.body[own], "right"), mode="clip") if len(rows.spans) else own
    yield at_tokens(HEADLESS_REPLY, begins[(last_stop > turns.body[own]) & (begins < last_stop)])


@detector
def _texts(block: Block) -> Found:
    rows, own = block.rows, block.trained_texts
    if not len(own):
        return
    start, end, stops = rows.segment_start[own], rows.segment_end[own], rows.landmarks.where(STOP)
    stops_beyond = (rows.ends_in_label | (rows.column("padding_labels") > 0))[rows.segment_row[own]] & rows.is_last[own]
    is_open = (count_between(stops, np.maximum(end - 2, start), end) == 0) & rows.is_trained(end - 1) & ~stops_beyond
    is_open &= (end - start > 1) & (rows.landmarks.at(end - 1) != rows.vocabulary.pad)
    yield at_tokens(OPEN_TEXT, end[is_open] - 1)
    is_alone = count_between(stops, start + 1, end) == 0
    yield at_tokens(OPEN_COMPLETION, end[is_open & is_alone & ~rows.is_trained(start + 1)] - 1)

"""The signs of a fault that one row can show, each as ranges of tokens. The rules judge what they mean."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from ranktrace_analyzer.derived.tokens.rows import Rows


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
    PAD_PAST_EMBEDDING = 29
    NEGATIVE_ID = 30


Found = Iterator[tuple[Sign, np.ndarray, np.ndarray]]

DISAGREEMENTS = {
    Sign.POSITIONS_SEGMENTS: ("position_starts", "segment_starts"),
    Sign.POSITIONS_CU: ("position_starts", "cu_starts"),
    Sign.SEGMENTS_CU: ("segment_starts", "cu_starts"),
}


def at_segments(rows: Rows, sign: Sign, chosen: np.ndarray) -> tuple[Sign, np.ndarray, np.ndarray]:
    return sign, rows.segment_start[chosen], rows.segment_end[chosen]


def at_tokens(sign: Sign, positions: np.ndarray) -> tuple[Sign, np.ndarray, np.ndarray]:
    return sign, positions, positions + 1

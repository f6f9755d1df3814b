"""The turns of a block of rows: each one's role, header, content and terminator."""

from functools import cached_property

import numpy as np
import polars as pl

from ranktrace.format.digest import mix
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.vocabulary import ENDS_TURN, SPACE, SPECIAL
from ranktrace_analyzer.findings.roles import ASSISTANT, TOOL


class Turns:
    """One entry a turn, in order. Content is `body` to `end`; what follows, up to `limit`, is the template's."""

    def __init__(self, rows: Rows) -> None:
        self.rows, marks = rows, rows.landmarks
        header, name_end, role = marks.headers
        bounds = np.append(header.searchsorted(rows.segment_start), len(header))
        header, name_end, role = (values[bounds[0] :] for values in (header, name_end, role))
        segment = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        segment_end = rows.segment_end[segment]
        limit = np.minimum(np.append(header[1:], rows.offsets[-1])[: len(header)], segment_end)
        body = marks.skip(name_end, limit, SPACE)
        closers = np.append(marks.where(ENDS_TURN), rows.offsets[-1])
        closer = closers[closers.searchsorted(name_end)]
        closed, is_last = closer < limit, limit == segment_end
        # A header with nothing after it prompts for a reply, stops one, or only closes a tool's result.
        hollow = ~closed & (body >= limit) & (is_last | (np.roll(role, 1) == TOOL)) | (name_end > limit)
        end = np.minimum(closer, limit)
        if not closed.all():
            end -= ~closed & ~is_last & (end > body) & marks.are(end - 1, SPACE)
        columns = [header, name_end, body, end, limit, role, segment, closed, is_last]
        if hollow.any():
            columns = [values[~hollow] for values in columns]
        self.header, self.name_end, self.body, self.end, self.limit = columns[:5]
        self.role, self.segment = columns[5:7]
        self.closed = columns[7]  # the token at `end` is its terminator
        self.is_last = columns[8]  # no header follows in its segment

    def __len__(self) -> int:
        return len(self.header)

    @cached_property
    def row(self) -> np.ndarray:
        return self.rows.segment_row[self.segment]

    @cached_property
    def trained(self) -> np.ndarray:
        """Trained tokens of each turn's content."""
        return self.rows.trained_between(self.body, self.end)

    @cached_property
    def replies(self) -> np.ndarray:
        """Which turns are the assistant's."""
        return np.flatnonzero(self.role == ASSISTANT)

    def words(self, turns: np.ndarray) -> np.ndarray:
        """Where the text of some turns begins, after such things as an empty reasoning block."""
        return self.rows.landmarks.skip(self.body[turns], self.end[turns], SPECIAL | SPACE)

    def segments_with(self, turns: np.ndarray | slice) -> np.ndarray:
        """For each segment, whether it holds any of these turns."""
        found = np.zeros(len(self.rows.segment_start), bool)
        found[self.segment[turns]] = True
        return found

    @cached_property
    def roles_present(self) -> np.ndarray:
        """For each role and segment, whether the segment has such a turn. Role 0 stands for any."""
        found = np.zeros((8, len(self.rows.segment_start)), bool)
        found[self.role, self.segment] = True
        found[0] = found.any(0)
        return found

    @cached_property
    def starts_whole(self) -> np.ndarray:
        """For each segment, whether nothing but the template comes before its first turn."""
        firsts = np.flatnonzero(np.diff(self.segment, prepend=-1))
        start, header = self.rows.segment_start[self.segment[firsts]], self.header[firsts]
        whole, late = start == header, np.flatnonzero(start < header)
        specials = self.rows.landmarks.are(start[late], SPECIAL) & ~self.rows.landmarks.are(start[late], ENDS_TURN)
        whole[late] = specials
        return self.segments_with(firsts[whole])

    def conversations(self) -> tuple[np.ndarray, dict[int, bytes]]:
        """A number for each row's roles, or 0 for a pack or a row with none; and the roles that each stands for."""
        bounds = self.header.searchsorted(self.rows.offsets)
        if not len(self):
            return np.zeros(len(bounds) - 1, np.int64), {}
        place = np.arange(len(self)) - bounds[self.row]
        weights = mix(np.arange(place.max() + 1, dtype=np.uint64)).view(np.int64)
        # Sums may wrap around; differences do not mind.
        numbers = np.diff(np.append(0, np.cumsum(weights[place] * self.role))[bounds])
        numbers *= np.bincount(self.rows.segment_row, minlength=len(numbers)) == 1
        firsts = pl.Series(numbers).arg_unique().to_list()
        roles = self.role.astype(np.uint8)
        return numbers, {int(numbers[at]): roles[bounds[at] : bounds[at + 1]].tobytes() for at in firsts if numbers[at]}

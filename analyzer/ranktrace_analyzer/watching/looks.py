"""Chooses how far back each look reads.

Most looks read the new steps and a few before them. A fault of a whole epoch does not show in so few, so now and then
a look reads as many steps as it can in about a second.
"""

from ranktrace.format.events import PassEnded
from ranktrace_analyzer.derived.losses.spikes import NEAREST, NEIGHBOURS
from ranktrace_analyzer.watching.recent import Reached, Recent

OVERLAP_STEPS = 2 * (NEIGHBOURS + NEAREST)  # a spike is judged by the steps before it, and told some steps later
WIDE_SECONDS = 1.0
WIDE_REST, REST_AFTER_A_PASS = 10, 2  # times as long as a wide look took, until the next
_MOST_GROWTH = 4  # from one wide look to the next


class Looks:
    def __init__(self) -> None:
        self.checked: Reached = {}
        self._is_wide, self._wide_steps = True, OVERLAP_STEPS
        self._wide_ended = self._wide_took = self._wide_at = 0.0
        self._wide_is_stale = False
        self._ended_passes: dict[int, float] = {}  # by rank: when its last pass ended

    def wide_is_due(self, now: float) -> bool:
        return self._wide_is_stale and now >= self._wide_at

    def steps_back(self, now: float, is_repeated: bool) -> int:
        """A look that is to confirm a finding reads the same steps again, and the new ones."""
        if not is_repeated:
            self._is_wide = now >= self._wide_at
        return self._wide_steps if self._is_wide else OVERLAP_STEPS

    def finish(self, trace: Recent, seconds: float, now: float) -> None:
        """Of a look that need not be repeated."""
        self.checked, self._wide_is_stale = trace.reached, not self._is_wide
        ended = {each.rank: each.time for each in trace.attempts[-1].all(PassEnded)}
        if self._is_wide:
            affordable = trace.span * min(WIDE_SECONDS / seconds, _MOST_GROWTH)
            self._wide_steps = max(int(affordable), 2 * OVERLAP_STEPS)
            self._wide_ended, self._wide_took = now, min(seconds, 2 * WIDE_SECONDS)  # the first may take far longer
            self._wide_at = now + WIDE_REST * self._wide_took
        elif not ended.items() <= self._ended_passes.items():
            self._wide_at = self._wide_ended + REST_AFTER_A_PASS * self._wide_took
        self._ended_passes |= ended

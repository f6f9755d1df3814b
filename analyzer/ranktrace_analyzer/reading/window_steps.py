"""A window of steps, as a user gives it and as it is named."""

import re

from ranktrace_analyzer.errors import RanktraceError

OPEN = 2**62  # the stop of a window that goes on to the end

_FORM = re.compile(r"([0-9]{0,18}):([0-9]{0,18})")


def parse_steps(steps: str | range) -> range:
    """`100:200` holds both ends, and either may be left out."""
    if isinstance(steps, range):
        if not steps or steps.step != 1 or steps.start < 0:
            raise RanktraceError(f"{steps} is no window of steps: it must count up by one, from 0 or later")
        return range(steps.start, min(steps.stop, OPEN))
    found = _FORM.fullmatch(steps) if isinstance(steps, str) else None
    if found is None or steps == ":":
        raise RanktraceError(f"`{steps}` is no window of steps; give FIRST:LAST, FIRST: or :LAST, as in 100:200")
    window = range(int(found[1] or 0), int(found[2]) + 1 if found[2] else OPEN)
    if not window:
        raise RanktraceError(f"the window {steps} ends before it begins")
    return window


def name_steps(steps: range) -> str:
    first, last = steps.start, steps.stop - 1
    if steps.stop == OPEN:
        return f"the steps from {first} on"
    if first == last:
        return f"step {first}"
    return f"steps {first}-{last}" if first else f"the steps up to {last}"


def stops_early(window: range | None) -> bool:
    """Of `Run.window`: whether the run's end was left out."""
    return window is not None and window.stop < OPEN


def moved(steps: range, by: int) -> range:
    """An open end stays open."""
    return range(steps.start + by, steps.stop + by if steps.stop < OPEN else OPEN)


def widened(steps: range, margin: int) -> range:
    return range(max(steps.start - margin, 0), min(steps.stop + margin, OPEN))

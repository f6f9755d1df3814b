"""Says where a recording has gaps, and which steps they cost."""

import math

from ranktrace.format.events import Gap
from ranktrace_analyzer.findings.wording import name_ranks

_SHOWN_RANGES = 4


def _lost_steps(gaps: list[Gap]) -> list[tuple[int, float]]:
    """The first and last of each stretch that some rank lost. One that never ended is endless."""
    # A gap that ended has two events, and the later one holds.
    ends = {(gap.rank, gap.first_step): gap.last_step for gap in gaps if gap.first_step is not None}
    merged: list[tuple[int, float]] = []
    for first, last in sorted((first, math.inf if last is None else last) for (_, first), last in ends.items()):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged


def _name_steps(first: int, last: float) -> str:
    if last == math.inf:
        return f"steps from {first:,} on"
    return f"step {first:,}" if last <= first else f"steps {first:,}-{last:,}"


def describe_gaps(gaps: list[Gap]) -> str:
    first, lost = gaps[0], _lost_steps(gaps)
    text = f"the recording has a gap on {name_ranks({gap.rank for gap in gaps})} ({first.where}: {first.cause})"
    if not lost:
        return text
    named = [_name_steps(*each) for each in lost[:_SHOWN_RANGES]]
    if more := len(lost) - len(named):
        named.append(f"{more:,} more stretches" if more > 1 else "one more stretch")
    return f"{text}, so {', '.join(named)} could not be read in full"

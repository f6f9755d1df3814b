"""The attempts of a recording, cut to some steps as the job's loss curve numbers them."""

from collections.abc import Callable, Sequence

from ranktrace.format.events import StateLoaded, StateSaved
from ranktrace_analyzer.interpreting.numbering import earlier_steps, renumbered
from ranktrace_analyzer.interpreting.options import Options, interpreted
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window import can_see, cut_to, marked
from ranktrace_analyzer.reading.window_steps import OPEN, widened

_AROUND = 2  # steps on each side of a checkpoint or a restore, which show the training that it belongs to


def _around(run: Run, step: int) -> Run:
    steps = widened(range(step, step + 1), _AROUND)
    return run.with_processes({rank: process.near(steps) for rank, process in run.processes.items()})


def steps_before(runs: Sequence[Run]) -> list[int]:
    """For each run, from which step it counts on. Only the rows beside its restore and that checkpoint are read."""
    found: list[int] = []
    for run in runs:
        files = {each.file for each in run.all(StateLoaded)} if found else set()
        saving = []
        for earlier, steps in zip(runs, found) if files else ():
            if saves := [each for each in earlier.all(StateSaved) if each.file in files]:
                saving.append(renumbered(_around(earlier, max(saves, key=lambda each: each.time).step), steps))
        if saving:
            run = _around(run, 1)
            run.earlier = saving
        found.append(earlier_steps(run) if saving else 0)
    return found


def runs_within(
    runs: Sequence[Run],
    offsets: Sequence[int],
    windows: Sequence[range],
    options: Options,
    before: Callable[[], list[Run]],
) -> list[Run]:
    """`runs` are as they were recorded. `before` gives those of earlier recordings, which are seldom needed."""
    found: list[Run] = []
    for run, offset, steps in zip(runs, offsets, windows):
        own = cut_to(run, steps, offset)
        if own.window is None and any(each.window is not None for each in found):
            own = marked(own, range(OPEN))  # it is whole, and what it resumed is not
        own = renumbered(interpreted(own, options), offset)
        own.is_last = run.is_last
        if can_see(own, found):
            own.earlier = [*(found[0].earlier if found else before()), *found]
            own.named_earlier = run.named_earlier
        found.append(own)
    return found

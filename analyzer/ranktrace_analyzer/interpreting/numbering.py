"""Numbers a resumed run's steps on from its checkpoint, where the job began to count afresh in a new process."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.format.events import Event, StateLoaded
from ranktrace_analyzer.derived.samples.resumes import find_resumes
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.processes import Process, ProcessView, RowFilter
from ranktrace_analyzer.reading.run import Run

_STEP_KEYS = ("step", "first_step", "last_step")


class _Renumbered(ProcessView):
    def __init__(self, inner: Process, earlier_steps: int) -> None:
        super().__init__(inner)
        self._earlier_steps = earlier_steps

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        events = self.inner.all(kind)
        names = [name for name in _STEP_KEYS if events and name in vars(events[0])]
        return [self._renumbered(event, names) for event in events] if names else events

    def _renumbered[Kind: Event](self, event: Kind, names: list[str]) -> Kind:
        steps = {name: step + self._earlier_steps for name in names if (step := vars(event)[name]) is not None}
        return changed(event, **steps)

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        for chunk in self.inner.chunks(table, columns, where):
            if "step" in columns:
                steps = pc.if_else(
                    pc.greater(chunk["step"], 0), pc.add(chunk["step"], self._earlier_steps), chunk["step"]
                )
                chunk = chunk.set_column(chunk.column_names.index("step"), "step", steps)
            yield chunk


def earlier_steps(run: Run) -> int:
    """Only where the very file that it loaded first is seen to be saved, and holds more than weights."""
    files = {event.file for event in run.all(StateLoaded) if event.step == 1 and not event.only_weights} - {0}
    if not files or not run.earlier or run.info.keyed is not None:
        return 0
    for epoch, checkpoints in find_resumes(run):
        if epoch.first.first_step == 1 and len(checkpoints) == 1 and checkpoints[0].files & files:
            return max(checkpoints[0].step - 1, 0) if checkpoints[0].run is not run else 0
    return 0


def renumbered(run: Run, steps: int | None = None) -> Run:
    steps = earlier_steps(run) if steps is None else steps
    if not steps:
        return run
    found = run.with_processes({rank: _Renumbered(process, steps) for rank, process in run.processes.items()})
    found.earlier, found.named_earlier, found.is_last = run.earlier, run.named_earlier, run.is_last
    return found

"""A launcher may kill its workers once they have finished, as Ray and a `Pool` do. Their traces are whole."""

from ranktrace.format.events import End, Event
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.processes import Process, ProcessView, StoredProcess


class _Ended(ProcessView):
    def __init__(self, inner: Process) -> None:
        super().__init__(inner)
        self.kinds = [*inner.kinds, End]

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return [changed(kind(), time=self.last_time)] if kind is End else self.inner.all(kind)

    def near(self, steps: range) -> Process:
        return _Ended(self.inner.near(steps))


def with_end(process: StoredProcess, status: int | None) -> Process:
    """It has ended if its command succeeded, and it wrote no row after it had come to rest."""
    return _Ended(process) if not process.ended and status == 0 and process.is_at_rest else process

"""The exceptions that ended a run, the first cause first."""

from dataclasses import dataclass
from pathlib import PureWindowsPath

from ranktrace.format.events import Frame, Raised
from ranktrace_analyzer.reading.run import Run, derived

# What a launcher raises when one of its ranks has died.
_LAUNCHER_ERRORS = {"ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "CalledProcessError"}
_INTERRUPTIONS = {"KeyboardInterrupt", "SignalException"}


@dataclass
class Failure:
    rank: int | None  # None for a process that is no rank
    event: Raised
    fetch: Raised | None = None  # the same exception as the loader, or its worker, saw it

    @property
    def origin(self) -> Raised:
        """The event with the frames in which it was raised."""
        return self.fetch if self.fetch and self.fetch.frames else self.event

    @property
    def waited(self) -> bool:
        """Whether it only says that the rank gave up waiting, or was stopped."""
        return gave_up_waiting(self.event) or self.event.type in _INTERRUPTIONS

    @property
    def line(self) -> str:
        return line_of(self.origin.frames)


def gave_up_waiting(raised: Raised) -> bool:
    return "peer-lost" in raised.signs or "timeout" in raised.signs


@derived
def _outside_fetches(run: Run) -> dict[int, list[Raised]]:
    found: dict[int, list[Raised]] = {}
    for raised in run.all(Raised):
        if raised.how != "fetch":
            found.setdefault(raised.rank, []).append(raised)
    return found


def failures_of(run: Run, rank: int) -> list[Raised]:
    """Without those of a fetch, which the job may have caught."""
    return _outside_fetches(run).get(rank, [])


def frame_name(frame: Frame) -> str:
    return f"{PureWindowsPath(frame.file).name}:{frame.line}"  # a Windows path splits at either slash


def line_of(frames: list[Frame]) -> str:
    """The innermost line of the job's own code, or else the innermost."""
    chosen = [frame for frame in frames if not frame.library] or frames
    return frame_name(chosen[-1]) if chosen else ""


def exit_status(run: Run) -> int | None:
    """The command's status, if this attempt was its last and it has ended."""
    statuses = list(run.statuses.values()) if run.is_last else []
    return next(filter(None, statuses), 0 if statuses and None not in statuses else None)


def _fatal_of(events: list[Raised], rank: int | None, status: int | None) -> Failure | None:
    ways = ["uncaught"]
    if status != 0:  # with status 0, whatever led to `sys.exit` was handled
        ways.append("exit")
    if status:
        ways.append("thread")
    event = next((event for how in ways for event in events if event.how == how), None)
    if event is None:
        return None
    fetches = [each for each in events if each.how == "fetch" and each.time <= event.time]
    # The loader's exception is this one only if no batch was delivered after it.
    if fetches and (fetches[-1].type == event.type or "from-worker" in event.signs):
        failed, last = fetches[-1].place, event.place
        if failed[0] != last[0] or failed[1] > last[1]:
            return Failure(rank, event, fetches[-1])
    return Failure(rank, event)


@derived
def fatal_failures(run: Run) -> list[Failure]:
    status = exit_status(run)
    by_rank: dict[int, list[Raised]] = {}
    for event in run.all(Raised):
        by_rank.setdefault(event.rank, []).append(event)
    found = [failure for rank, events in by_rank.items() if (failure := _fatal_of(events, rank, status))]
    if not found and status:
        outside = (_fatal_of(helper.all(Raised), None, status) for helper in run.helpers)
        found = [each for each in outside if each and each.event.type not in _LAUNCHER_ERRORS and not each.waited]
    return sorted(found, key=lambda failure: (failure.waited, failure.origin.time))


def has_failed(run: Run) -> bool:
    return bool(fatal_failures(run) or exit_status(run))

"""Whether this process is recording, and the guard that keeps the recorder's own faults from the job."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ranktrace.runtime.sites import is_recorder

if TYPE_CHECKING:
    from ranktrace.runtime.recording import Recording
    from ranktrace.settings import Settings

settings: Settings | None = None
recording: Recording | None = None
missing_hooks: list[str] = []  # hooks outlive a recording, and are inherited by forked ranks
warned = False


class _Thread(threading.local):
    """What the current thread is in the middle of."""

    in_model = False
    in_collective = False
    in_fetch = False
    muted = False  # a loader is replaying batches to itself
    scoring: dict[Any, int] | None = None  # inside a library's evaluation loop: gathers seen for each batch
    fetched: Any = None  # what the last fetch on this thread found out
    wrapper: Any = None  # the library loader that is reading from a torch loader


thread = _Thread()


def warn_once(problem: str) -> None:
    global warned
    if not warned:
        warned = True
        # Not warnings.warn: a job may have turned warnings into errors.
        with contextlib.suppress(Exception):
            print(f"ranktrace: {problem}. The job goes on; its trace will be incomplete.", file=sys.stderr)


def _is_from_signal_handler(error: Exception) -> bool:
    """A handler may run in the middle of recorder code. It is known by its argument: the frame that it interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in zip(frames, frames[1:]):
        if not is_recorder(inner.f_code.co_filename):
            for value in inner.f_locals.values():
                if any(item is outer for item in (value if type(value) is tuple else [value])):
                    return True
    return False


def report_fault(where: str, error: Exception) -> None:
    is_the_jobs_own = False
    with contextlib.suppress(Exception):
        is_the_jobs_own = _is_from_signal_handler(error)
    if is_the_jobs_own:
        raise error
    with contextlib.suppress(Exception):
        if thread.fetched is not None and recording is not None and recording.is_worker:
            thread.fetched.fault = (where, type(error).__name__)  # its rank warns, and marks the gap
            return
        if recording is not None:
            recording.gap(where, type(error).__name__)
    with contextlib.suppress(Exception):
        warn_once(f"{where} failed with {error!r}")


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Run recorder code. If it fails, mark the gap and return None."""
    try:
        return function(*args)
    except Exception as error:
        report_fault(getattr(function, "__name__", "a hook"), error)
        return None

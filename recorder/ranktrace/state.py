"""Whether this process is recording, and the guard that keeps the recorder's own faults from the job."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ranktrace.recording import Recording
    from ranktrace.settings import Settings

settings: Settings | None = None
recording: Recording | None = None
_warned = False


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
    global _warned
    if not _warned:
        _warned = True
        # Not warnings.warn: a job may have turned warnings into errors.
        with contextlib.suppress(Exception):
            print(f"ranktrace: {problem}. The job goes on; its trace will be incomplete.", file=sys.stderr)


def report_fault(where: str, error: Exception) -> None:
    with contextlib.suppress(Exception):
        warn_once(f"{where} failed with {error!r}")
    with contextlib.suppress(Exception):
        if recording is not None:
            recording.gap(where, type(error).__name__)


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Run recorder code. If it fails, mark the gap and return None."""
    try:
        return function(*args)
    except Exception as error:
        report_fault(function.__name__, error)
        return None

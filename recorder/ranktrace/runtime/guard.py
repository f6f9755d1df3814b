"""Keeps the recorder's own faults from the job."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ranktrace.runtime.sites import is_recorder

missing_hooks: list[str] = []  # hooks outlive a recording, and are inherited by forked ranks
warned = False
# `state` replaces this. It gives False where another process will warn.
mark_gap: Callable[[str, str], bool] = lambda where, cause: True  # noqa: E731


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
        if not mark_gap(where, type(error).__name__):
            return
    with contextlib.suppress(Exception):
        warn_once(f"{where} failed with {error!r}")


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Run recorder code. If it fails, mark the gap and return None."""
    try:
        return function(*args)
    except Exception as error:
        report_fault(getattr(function, "__name__", "a hook"), error)
        return None

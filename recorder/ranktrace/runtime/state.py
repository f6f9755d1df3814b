"""Whether this process is recording, and what each of its threads is in the middle of."""

import threading
from typing import TYPE_CHECKING, Any

from ranktrace.runtime import guard

if TYPE_CHECKING:
    from ranktrace.runtime.recording import Recording
    from ranktrace.settings import Settings

settings: "Settings | None" = None
recording: "Recording | None" = None


class _Thread(threading.local):
    in_model = False
    in_backward = False
    in_collective = False
    in_fetch = False
    muted = False  # a loader is replaying batches to itself
    scoring: dict[Any, int] | None = None  # inside a library's evaluation loop: gathers seen for each batch
    fetched: Any = None  # what the last fetch on this thread found out
    drawn: Any = None  # the indices that it is fetching, with the versions of their stored tensors
    lookups: Any = None  # a table, and the list of the rows that are read from it for one sample
    wrapper: Any = None  # the `LoaderWrapper` that is reading from a torch loader


thread = _Thread()


def _mark_gap(where: str, cause: str) -> bool:
    if recording is not None and recording.is_worker and thread.fetched is not None:
        thread.fetched.fault = (where, cause)  # its rank warns, and marks the gap
        return False
    if recording is not None:
        recording.gap(where, cause)
    return True


guard.mark_gap = _mark_gap

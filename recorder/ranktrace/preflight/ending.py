"""Ends a rank without the job's own exit code. Ranks meet in their store, so that none waits in a collective."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
from typing import Any, NoReturn

import torch

from ranktrace import activation
from ranktrace.runtime.recording import Recording

PATIENCE_SECONDS = 30.0
CLEAN_UP_SECONDS = 5.0
_STOPPED, _DONE = "ranktrace/stopped", "ranktrace/done"


def _group() -> tuple[Any, int] | None:
    """The default group's store and size."""
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    return distributed.distributed_c10d._get_default_store(), distributed.get_world_size()


def _all_have(key: str, seconds: float) -> bool:
    group, deadline = _group(), time.monotonic() + seconds
    while group is not None and group[0].add(key, 0) < group[1]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _count(key: str, change: int) -> None:
    if group := _group():
        group[0].add(key, change)


def announce_stop() -> None:
    _count(_STOPPED, 1)


def all_stop_too() -> bool:
    announce_stop()
    if not (agreed := _all_have(_STOPPED, PATIENCE_SECONDS)):
        _count(_STOPPED, -1)
    return agreed


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _end_workers() -> None:
    """As multiprocessing does at exit, which also frees their semaphores. It may wait for a child that never ends."""
    thread = threading.Thread(target=multiprocessing.util._exit_function, daemon=True)  # type: ignore[attr-defined]
    thread.start()
    thread.join(CLEAN_UP_SECONDS)


def end(recording: Recording) -> NoReturn:
    activation.stop()
    flush_output()
    _end_workers()
    _count(_DONE, 1)
    # Another rank may have much more to read, but one that has not even stopped never will.
    if _all_have(_STOPPED, PATIENCE_SECONDS):
        _all_have(_DONE, float("inf"))
    # Without a group, each of this node's ranks speaks only for itself.
    awaited = 1 if _group() else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    with open(recording.settings.preflight_file, "a") as file:
        file.write(f"{awaited}\n")
    # If it exited, its launcher would go on to what follows the training. The command ends them both.
    time.sleep(PATIENCE_SECONDS)
    os._exit(0)

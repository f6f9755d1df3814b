"""Watches the ways in which a process ends. No signal handler is installed: it would change how the job dies."""

import multiprocessing.process
import multiprocessing.queues
import os
import sys
import threading
from types import ModuleType
from typing import Any

from ranktrace.capture.failures import end_recording, record_failure
from ranktrace.capture.resting import rest
from ranktrace.runtime.patching import Watch, Watcher, watch
from ranktrace.runtime.recording import Recording


def install(torch: ModuleType) -> None:
    _watch_hook(sys, _uncaught)
    watch(sys, "exit", _exit_called)
    watch(os, "_exit", _exit_now)
    _watch_hook(threading, _thread_failed)
    watch(multiprocessing.process.BaseProcess, "run", _child_runs)
    watch(multiprocessing.queues.SimpleQueue, "put", _result_sent)


def _result_sent(recording: Recording, *args: Any, **kwargs: Any) -> None:
    """A pool's worker hands each result back this way. A task that only called a model is not waited for."""
    has_worked = recording.has_loader or recording.optimizer_steps
    if has_worked and multiprocessing.parent_process() and recording.place != recording.notes(_Task).place:
        recording.notes(_Task).place = recording.place
        rest(recording)


class _Task:
    place = (-1, -1)  # of the last batch of the last one


def _watch_hook(module: ModuleType, watcher: Watcher) -> None:
    # Libraries compare the two names, to learn whether the job has a hook of its own.
    is_default = module.excepthook is module.__excepthook__
    watch(module, "excepthook", watcher)
    if is_default:
        vars(module)["__excepthook__"] = module.excepthook


def _uncaught(recording: Recording, kind: Any, error: BaseException, traceback: Any) -> None:
    if not hasattr(sys, "ps1"):  # a prompt outlives its errors
        record_failure(recording, error, "uncaught")


def _exit_called(recording: Recording, status: Any = None) -> None:
    # torch.multiprocessing and Hydra catch a job's exception and exit with 1.
    if status and (error := sys.exc_info()[1]) is not None:
        record_failure(recording, error, "exit")


def _exit_now(recording: Recording, status: int) -> None:
    # A forked child always ends here, and never runs exit handlers.
    _exit_called(recording, status)
    end_recording(recording)


def _thread_failed(recording: Recording, details: Any) -> None:
    if isinstance(details.exc_value, Exception):
        record_failure(recording, details.exc_value, "thread")


def _child_runs(recording: Recording, process: Any) -> Watch:
    _, error = yield
    if isinstance(error, Exception):
        record_failure(recording, error, "exit")

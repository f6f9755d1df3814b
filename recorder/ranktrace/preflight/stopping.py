"""Takes the training thread over after the first steps, and never gives it back."""

import os
import threading
import traceback
from types import ModuleType
from typing import Any, NoReturn

from ranktrace.capture.failures import record_failure
from ranktrace.capture.graph import is_in_backward
from ranktrace.capture.passes import Pass
from ranktrace.format.events import Preflight
from ranktrace.format.tables import NO_STEP
from ranktrace.preflight import ending, reading
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording

LOADERLESS_STEPS = 32  # a job may warm its model up on made-up batches before it has a loader
MOST_BACKWARDS = 256  # an optimizer that is not torch's is never seen to step


class _Training:
    def __init__(self) -> None:
        self.steps = self.loaderless_steps = self.backwards = 0
        self.thread: int | None = None
        self.is_stopped = False


def install(torch: ModuleType) -> None:
    if state.settings is not None and state.settings.preflight_steps:
        watch(torch.autograd, "backward", _backward)
        watch(torch.utils.data.DataLoader, "__init__", reading.loader_made)
        Recording.on_step = _stepped
        Pass.on_begin, Pass.on_end = reading.pass_began, _pass_ended


def _learning_pass(recording: Recording) -> Pass | None:
    """That of the last backward pass, if a loader delivered its batch."""
    owner = recording.learning.owner if recording.learning else None
    return owner if isinstance(owner, Pass) and owner.about.source != "model" else None


def _backward(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    if is_in_backward() or state.thread.in_backward or state.thread.in_fetch or recording.is_worker:
        return
    if (yield).error is None:
        training = recording.notes(_Training)
        training.backwards, training.thread = training.backwards + 1, threading.get_ident()
        if training.backwards >= MOST_BACKWARDS and not training.steps + training.loaderless_steps:
            _stop(recording)


def _stepped(recording: Recording) -> None:
    training, current = recording.notes(_Training), _learning_pass(recording)
    if state.thread.in_fetch or recording.is_worker:
        return
    if current is None:
        training.loaderless_steps += 1
        if training.loaderless_steps >= max(LOADERLESS_STEPS, recording.settings.preflight_steps):
            _stop(recording)
        return
    training.steps += 1
    if training.steps >= recording.settings.preflight_steps:
        _stop(recording)
    elif current.has_ended:
        _stop_if_all_do(recording)


def _pass_ended(ended: Pass) -> None:
    """The data may run out before the steps do, and what follows an epoch is often a checkpoint."""
    recording = ended.recording
    if ended is _learning_pass(recording) and recording.notes(_Training).thread == threading.get_ident():
        _stop_if_all_do(recording)


def _stop_if_all_do(recording: Recording) -> None:
    # A rank with more data may be waiting for this one in a collective.
    if not recording.notes(_Training).is_stopped and ending.all_stop_too():
        _read_and_end(recording)


def _stop(recording: Recording) -> NoReturn:
    ending.announce_stop()
    _read_and_end(recording)


def _read_and_end(recording: Recording) -> NoReturn:
    training = recording.notes(_Training)
    training.is_stopped = True
    recording.event(Preflight(training.steps or training.loaderless_steps))
    recording.library_step = lambda: NO_STEP
    try:
        reading.read_the_rest(recording)
        ending.end(recording)
    except BaseException as error:  # the job must not get it: its handlers may save the model
        traceback.print_exc()
        record_failure(recording, error, "uncaught")
        ending.flush_output()
        os._exit(1)

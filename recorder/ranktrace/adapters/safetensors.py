"""safetensors: a file of weights that is saved during training, or loaded before it, may be a checkpoint."""

import os
from types import ModuleType
from typing import Any

from ranktrace.format.events import StateLoaded, StateSaved
from ranktrace.hooks.saving import has_progress, is_state, note_state
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording

HOOKS = {"safetensors.torch": "install"}


def install(module: ModuleType) -> None:
    watch(module, "save_file", _saved)
    watch(module, "load_file", _loaded)


def _saved(recording: Recording, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
    if recording.learning is not None and not state.thread.in_fetch:
        note_state(recording, StateSaved, os.fsdecode(filename))


def _loaded(recording: Recording, filename: Any, *args: Any, **kwargs: Any) -> Watch:
    if not state.thread.in_fetch:
        tensors, error = yield
        if error is None and is_state(tensors):
            note_state(recording, StateLoaded, os.fsdecode(filename), weights=not has_progress(tensors))

"""torchdata's stateful loader: its own worker loop, its saved state, and the batches that it replays to itself."""

import sys
from types import ModuleType
from typing import Any

from ranktrace.format.events import StateLoaded, StateSaved
from ranktrace.hooks.fetch import watch_worker
from ranktrace.hooks.saving import note_state
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, replace, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack

HOOKS = {"torchdata.stateful_dataloader.stateful_dataloader": "install"}
STACK = Stack(packages=("torchdata",))


def install(module: ModuleType) -> None:
    replace(sys.modules["torchdata.stateful_dataloader.worker"], "_worker_loop", watch_worker, module)
    watch(module.StatefulDataLoader, "_get_iterator", _iterator_built)
    watch(module.StatefulDataLoader, "state_dict", _state_saved)
    watch(module.StatefulDataLoader, "load_state_dict", _state_loaded)


def _iterator_built(recording: Recording, loader: Any) -> Watch:
    outer, state.thread.muted = state.thread.muted, True
    yield
    state.thread.muted = outer


def _state_saved(recording: Recording, loader: Any) -> None:
    # A loader that wraps this one may ask at every batch, whether or not the job will save.
    if state.thread.wrapper is None and recording.latest is not None:
        note_state(recording, StateSaved, None, loader=True)


def _state_loaded(recording: Recording, *args: Any, **kwargs: Any) -> None:
    note_state(recording, StateLoaded, None, loader=True)

"""Watches what the job saves and loads: predictions are results, and training state is a checkpoint."""

import os
import pickle
import re
import sys
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ranktrace.capture.predictions import record_result
from ranktrace.capture.written import Written, file_digest
from ranktrace.format.digest import digest_bytes
from ranktrace.format.events import StateLoaded, StateSaved
from ranktrace.runtime import stacks, state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import caller, module_of
from ranktrace.tensors.containers import mapping_of

_WEIGHTS_KEY = re.compile(r"(.*\.)?(weight|bias)|.*state_dict.*|param_groups|model|net|opt|optim(izer)?|.*rng.*")
_STATE_KEY = re.compile(_WEIGHTS_KEY.pattern + r"|weights|(global_)?step|epoch")
_PROGRESS_KEY = re.compile(r"param_groups|opt|optim\w*|\w*(rng|step|iter|epoch)\w*")


def install(torch: ModuleType) -> None:
    watch(torch.serialization, "save", _torch_saved, torch)
    watch(torch.serialization, "load", _torch_loaded, torch)
    watch(pickle, "dump", _pickled, sys.modules.get("_pickle"))
    for name in ("save", "savetxt"):
        watch(np, name, _array_saved)
    for name in ("savez", "savez_compressed"):
        watch(np, name, _arrays_saved)


def install_sharded_saver(module: ModuleType) -> None:
    for name in ("save", "async_save", "save_state_dict"):
        if hasattr(module, name):
            watch(module, name, _sharded_saved)


def install_sharded_loader(module: ModuleType) -> None:
    for name in ("load", "load_state_dict"):
        if hasattr(module, name):
            watch(module, name, _sharded_loaded)


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, (str, os.PathLike)) else None


def note_state(
    recording: Recording, kind: type[StateSaved], path: str | None, loader: bool = False, weights: bool = False
) -> None:
    """Record that state was saved or loaded. The end of its path is enough to pair the two."""
    file = digest_bytes(os.fsencode("/".join(os.path.abspath(path).split(os.sep)[-2:]))) if path else 0
    used = recording.consumed
    place = (used.pass_id, used.batch) if used else recording.place
    is_guess = used is not None and not used.matched
    recording.event(kind(recording.step, place, file, loader, only_weights=weights, guessed=is_guess))


def _has_key(value: Any, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(key, str) and pattern.fullmatch(key) for key, _ in zip(mapping_of(value) or (), range(64)))


def is_state(value: Any, pattern: re.Pattern[str] = _STATE_KEY) -> bool:
    return isinstance(value, torch.nn.Module) or _has_key(value, pattern)


def has_progress(value: Any) -> bool:
    """Whether some state says how far training had come, and holds more than weights."""
    return _has_key(value, _PROGRESS_KEY)


def record_saved(recording: Recording, file: Any, value: Any, may_be_log: bool = False) -> None:
    path = _path_of(file)
    if path and not state.thread.in_fetch and recording.has_evaluated:
        recording.notes(Written).known = os.path.abspath(path)
        record_result(recording, os.path.basename(path), "saved", value, file_digest(path) if may_be_log else None)


def _torch_saved(recording: Recording, obj: Any = None, f: Any = None, *args: Any, **kwargs: Any) -> None:
    if not module_of(caller()).startswith(stacks.known.serialisers):
        if is_state(obj) and recording.latest is not None:
            note_state(recording, StateSaved, _path_of(f))
        # Predictions are often saved beside an epoch number, but never beside weights.
        if not is_state(obj, _WEIGHTS_KEY):
            record_saved(recording, f, obj)


def _torch_loaded(recording: Recording, f: Any = None, *args: Any, **kwargs: Any) -> Watch:
    if not state.thread.in_fetch and not module_of(caller()).startswith(stacks.known.serialisers):
        value, error = yield
        if error is None and is_state(value):
            note_state(recording, StateLoaded, _path_of(f), weights=not has_progress(value))


def _folder_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader") or next(iter(args), None)
    return _path_of(kwargs.get("checkpoint_id") or getattr(storage, "path", None))


def _sharded_saved(recording: Recording, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    # `async_save` calls `save` from another thread or process, after the job has gone on.
    if recording.latest is not None and not module_of(caller()).startswith("torch.distributed.checkpoint"):
        note_state(recording, StateSaved, _folder_of(args, kwargs))


def _sharded_loaded(recording: Recording, state_dict: Any, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None:
        # An object with a `state_dict` of its own may hold anything.
        has_objects = any(hasattr(each, "load_state_dict") for each in dict.values(mapping_of(state_dict) or {}))
        is_weights = not has_objects and not has_progress(state_dict)
        note_state(recording, StateLoaded, _folder_of(args, kwargs), weights=is_weights)


def _pickled(recording: Recording, obj: Any = None, file: Any = None, *args: Any, **kwargs: Any) -> None:
    if not module_of(caller()).startswith(stacks.known.serialisers) and not is_state(obj, _WEIGHTS_KEY):
        record_saved(recording, file, obj, may_be_log=True)


def _array_saved(recording: Recording, *args: Any, **kwargs: Any) -> None:
    given = dict(zip(("file", "arr"), args)) | kwargs
    record_saved(recording, given.get("file", given.get("fname")), given.get("arr", given.get("X")))


def _arrays_saved(recording: Recording, file: Any = None, *args: Any, **kwargs: Any) -> None:
    record_saved(recording, file, {f"arr_{index}": value for index, value in enumerate(args)} | kwargs)

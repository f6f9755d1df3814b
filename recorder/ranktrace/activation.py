"""Turns recording on and off. Hooks go in as the job imports each library, and never import one themselves."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ranktrace import patching, state
from ranktrace.settings import VARIABLE, Settings

if TYPE_CHECKING:
    from ranktrace.recording import Recording

# The job's module, and the function that hooks it.
_INSTALLERS = {
    "torch": "hooks:install",
    "torch._dynamo.eval_frame": "patching:hide_from_dynamo",
    "torch.distributed.algorithms.join": "hooks.layout:install_join",
    "torch.distributed.device_mesh": "hooks.layout:install_mesh",
    "accelerate.accelerator": "adapters.accelerate:install_accelerator",
    "accelerate.data_loader": "adapters.accelerate:install_loaders",
    "datasets.arrow_dataset": "adapters.datasets:install",
    "lightning.pytorch.trainer.trainer": "adapters.lightning:install",
    "pytorch_lightning.trainer.trainer": "adapters.lightning:install",
    "torchdata.stateful_dataloader.stateful_dataloader": "adapters.torchdata:install",
    "torchmetrics.metric": "adapters.torchmetrics:install",
    "transformers.generation.utils": "adapters.transformers:install_generation",
    "transformers.modeling_utils": "adapters.transformers:install_models",
    "transformers.tokenization_utils_base": "adapters.transformers:install_tokenizers",
    "transformers.trainer": "adapters.transformers:install_trainer",
}

# A forked child must never free its parent's recording: it may hold CUDA events and pinned memory.
_inherited: list["Recording"] = []


def from_environment() -> None:
    if state.settings is None and os.environ.get(VARIABLE):
        state.settings = state.attempt(Settings.from_environment)
        state.attempt(_register)


def start(settings: Settings) -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    if state.settings is not None:
        return undo
    for name, value in settings.environment(os.environ).items():
        undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)
    state.settings, state.warned = settings, False
    state.attempt(_register)
    if recording := state.attempt(_begin):
        state.attempt(recording.note_group)  # the job may have joined one already
    undo.push(lambda _type, error, _traceback: stop(error))
    return undo


def stop(error: BaseException | None = None) -> None:
    if state.recording is not None:
        state.attempt(state.recording.close, error)
    state.settings = state.recording = None
    if facts := sys.modules.get("ranktrace.tokenizer_facts"):
        facts.announce(None)  # the next recording may be of other data


def add_records(name: str, records: Iterable[Any], id_key: str | None) -> None:
    from ranktrace.conversations import record_conversations

    if recording := _begin():
        record_conversations(recording, name, records, id_key)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _begin() -> "Recording | None":
    from ranktrace.recording import Recording

    if state.recording is None and state.settings is not None:
        state.recording = Recording(state.settings)
    return state.recording


@functools.cache
def _register() -> None:
    import wrapt

    for module, installer in _INSTALLERS.items():
        wrapt.register_post_import_hook(functools.partial(state.attempt, _install, installer), module)
    # Registered before the job's own exit handlers, so that it runs after them.
    atexit.register(stop)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _install(installer: str, module: ModuleType) -> None:
    _begin()
    patching.install(installer, module)


def _after_fork() -> None:
    # The parent's files and writer thread stay with the parent.
    if state.recording is not None:
        _inherited.append(state.recording)
        state.recording = None
        if child := state.attempt(_begin):
            child.forked = True

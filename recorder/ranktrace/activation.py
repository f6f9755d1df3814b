"""Turns recording on and off. Hooks go in as the job imports each library, and never import one themselves."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from _ranktrace_tripwire import INSTALLERS  # importing it begins to watch the job's imports
from ranktrace.runtime import guard, patching, state
from ranktrace.settings import NEEDED_LIBRARIES, VARIABLE, Settings, python_version

if TYPE_CHECKING:
    from ranktrace.runtime.recording import Recording

_hooked: set[str] = set()
_has_started = False  # hooks go in from the first recording on, and stay

# A forked child must never free its parent's recording: it may hold tensors on a device.
_inherited: list["Recording"] = []


def from_environment(text: str | None = None) -> None:
    """Join the recording that a parent process asked for, unless this process has had one."""
    text = text or os.environ.get(VARIABLE)
    if _has_started or not text:
        return
    settings = guard.attempt(Settings.from_json, text)
    # A script may run tools in another Python, which was never meant to have the recorder's libraries.
    if settings and (settings.python == python_version() or all(map(importlib.util.find_spec, NEEDED_LIBRARIES))):
        state.settings = settings
        guard.attempt(_hook_loaded_modules)


def hook(module: ModuleType) -> None:
    """Install the hooks of a module that has finished loading."""
    if _has_started and module.__name__ not in _hooked:
        _hooked.add(module.__name__)
        guard.attempt(_install, module)


def start(settings: Settings) -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    from_environment()
    if state.settings is not None:
        return undo
    for name, value in settings.environment(os.environ).items():
        undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)
    state.settings, guard.warned = settings, False
    guard.attempt(_hook_loaded_modules)
    if recording := guard.attempt(_begin):
        guard.attempt(recording.note_group)  # the job may have joined one already
    undo.push(lambda _type, error, _traceback: stop(error))
    return undo


def stop(error: BaseException | None = None) -> None:
    if state.recording is not None:
        from ranktrace.capture.failures import end_recording

        guard.attempt(end_recording, state.recording, error)
    state.settings = state.recording = None
    if facts := sys.modules.get("ranktrace.capture.tokenizer_facts"):
        facts.forget()  # the next recording may be of other data


def add_records(name: str, records: Iterable[Any], id_key: str | None) -> None:
    if recording := _begin():
        from ranktrace.capture.conversations import record_conversations

        record_conversations(recording, name, records, id_key)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _begin() -> "Recording | None":
    if state.recording is None and state.settings is not None:
        from ranktrace.runtime.recording import Recording

        state.recording = Recording(state.settings)
    return state.recording


def _hook_loaded_modules() -> None:
    global _has_started
    if not _has_started and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    _has_started = True
    for name in INSTALLERS:
        module = sys.modules.get(name)
        # One that is importing torch at this moment is hooked when it has finished.
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            hook(module)


def _install(module: ModuleType) -> None:
    _begin()
    for installer in INSTALLERS[module.__name__]:
        patching.install(installer, module)


def _after_fork() -> None:
    # The parent's files and writer thread stay with the parent.
    if state.recording is not None:
        _inherited.append(state.recording)
        state.recording = None
        if child := guard.attempt(_begin):
            child.forked = True

"""Notes which files the job opens. An audit hook sees every way to open one, and leaves `open` itself as it is."""

import os
import sys
from types import ModuleType
from typing import Any

from ranktrace.capture.sources import DATA_SUFFIXES, TOKENIZER_SUFFIXES, Opened
from ranktrace.runtime import guard, state
from ranktrace.runtime.patching import uncompiled, without_compiler

_SUFFIXES = DATA_SUFFIXES + TOKENIZER_SUFFIXES


def install(torch: ModuleType) -> None:
    sys.addaudithook(_audited)


def _opened(file: Any, mode: Any, flags: int) -> None:
    recording = state.recording
    if recording is None or recording.is_worker or state.thread.in_fetch or not isinstance(file, (str, os.PathLike)):
        return
    path = os.fsdecode(file)
    if path.endswith(_SUFFIXES) and not flags & (os.O_WRONLY | os.O_RDWR) and "site-packages" not in path:
        recording.notes(Opened).add(os.path.abspath(path))


@uncompiled
def _audited(event: str, arguments: tuple[Any, ...]) -> None:
    # As Python shuts down, this module's names may be gone.
    if event == "open" and state is not None and state.recording is not None:
        without_compiler(guard.attempt, _opened, *arguments)

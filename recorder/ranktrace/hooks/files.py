"""Notes which files the job opens. An audit hook sees every way to open one, and leaves `open` itself as it is."""

import os
import sys
from types import ModuleType
from typing import Any

from ranktrace.capture.sources import DATA_SUFFIXES, TOKENIZER_SUFFIXES, Opened
from ranktrace.capture.text_tables import TABLE_SUFFIXES
from ranktrace.capture.written import Written, note_writing, read_written
from ranktrace.runtime import guard, state
from ranktrace.runtime.patching import uncompiled, without_compiler

_SUFFIXES = DATA_SUFFIXES + TOKENIZER_SUFFIXES


def install(torch: ModuleType) -> None:
    sys.addaudithook(_audited)


def _file_used(event: str, file: Any, mode: Any = None, flags: int = 0, *rest: Any) -> None:
    recording = state.recording
    if recording is None or recording.is_worker or state.thread.in_fetch or not isinstance(file, (str, os.PathLike)):
        return
    if event != "open":
        read_written(recording)
        return
    path = os.fsdecode(file)
    if "site-packages" in path or recording.notes(Written).is_reading:
        return
    if not flags & (os.O_WRONLY | os.O_RDWR):
        if path.endswith(_SUFFIXES):
            recording.notes(Opened).add(os.path.abspath(path))
    # A file that is added to may hold the rows of other runs, or of other ranks.
    elif flags & (os.O_TRUNC | os.O_EXCL) and path.endswith(TABLE_SUFFIXES):
        note_writing(recording, os.path.abspath(path))


@uncompiled
def _audited(event: str, arguments: tuple[Any, ...]) -> None:
    # Each hash of a tensor comes through here, so the events are a constant. As Python shuts down, names may be gone.
    if event not in {"open", "os.remove", "os.rename", "shutil.move", "shutil.rmtree"}:
        return
    if state is not None and state.recording is not None:
        without_compiler(guard.attempt, _file_used, event, *arguments)

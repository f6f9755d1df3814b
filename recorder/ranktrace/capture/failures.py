"""Describes an exception: its frames, and a bounded summary of their locals. No method of a local is ever called."""

import itertools
import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any

from ranktrace.capture.batch_access import batch_uses
from ranktrace.capture.conversations import id_of, record_conversations, roles_in
from ranktrace.capture.probes import WRITE_SECONDS
from ranktrace.capture.written import read_written
from ranktrace.format.events import Local, Raised
from ranktrace.runtime import guard
from ranktrace.runtime.recording import MOST_FRAMES, Recording, describe_frame
from ranktrace.runtime.sites import is_recorder
from ranktrace.tensors.containers import attributes_of, is_array, mapping_of

FRAMES_WITH_LOCALS = 8
MOST_LOCALS = 40
LONGEST_MESSAGE = 2000
_SAMPLER_NAME = re.compile("Sampler|Packer|Planner|Batcher")


def _summarise(value: Any, deep: bool = True) -> Local:
    summary = Local(type(value).__name__)
    if type(value) in (int, bool):
        summary.value = value if abs(value) < 2**63 else None
    elif type(value) in (list, tuple, dict, set, str, range):
        summary.length = len(value)
    elif type(value).__module__ in ("torch", "numpy") and is_array(value) and not getattr(value, "is_nested", False):
        summary.length = int(value.shape[0]) if value.ndim else 1
    elif deep and (attributes := attributes_of(value)):
        summary.sampler = any(_SAMPLER_NAME.search(each.__name__) for each in type(value).__mro__)
        summary.attributes = dict(_summarise_all(attributes, deep=False))
    if roles := roles_in(value):
        summary.roles, summary.id = roles, id_of(value, "id")
    return summary


def _summarise_all(variables: Any, deep: bool = True) -> dict[str, Local]:
    named = ((name, value) for name, value in list(variables.items()) if type(name) is str and name[:2] != "__")
    summaries = ((name, _summarise(value, deep)) for name, value in named)
    return dict(itertools.islice(((name, own) for name, own in summaries if own != Local(own.type)), MOST_LOCALS))


def _fetched_index(frames: list[FrameType]) -> int | None:
    """The argument of the innermost dataset's `__getitem__`."""
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount == 2:
            owner, index = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            if mapping_of(owner) is None and (type(index) is int or type(index).__name__ in ("int64", "int32")):
                return int(index)  # type: ignore[arg-type]
    return None


def _record_collection(frames: list[FrameType], recording: Recording) -> None:
    """Keep the roles of the longest list of conversations among the locals, so that all bad ones can be named."""
    lists = [
        (name, value)
        for frame in frames
        for name, value in list(frame.f_locals.items())
        if type(value) is list and len(value) > 1 and roles_in(value[0])
    ]
    if lists:
        name, value = max(lists, key=lambda entry: (len(entry[1]), id_of(entry[1][0], "id") is not None))
        record_conversations(recording, name, value, "id")


def describe_failure(error: BaseException, how: str, recording: Recording | None = None) -> Raised:
    """Pass no recording for an exception inside a fetch, where the sample is known and the batch does not exist."""
    stack = [entry for entry in traceback.walk_tb(error.__traceback__) if not is_recorder(entry[0].f_code.co_filename)]
    stack = stack[-MOST_FRAMES:]
    live, frames = [frame for frame, _ in stack], [describe_frame(*entry) for entry in stack]
    own = [index for index, frame in enumerate(frames) if not frame.library]
    for index in {*own[-FRAMES_WITH_LOCALS:], *range(len(frames))[-FRAMES_WITH_LOCALS:]}:
        frames[index].source = linecache.getline(frames[index].file, frames[index].line or 0).strip()[:200]
        frames[index].locals = _summarise_all(live[index].f_locals)
    # The traceback module copes with an exception whose __str__ raises.
    message = "".join(traceback.format_exception_only(type(error), error)).partition(": ")[2].strip()
    step, place = (recording.step, recording.place) if recording else (0, (-1, -1))
    raised = Raised(how, step, place, type(error).__name__, message[:LONGEST_MESSAGE], frames, _fetched_index(live))
    if recording is not None and raised.index is None:
        _record_collection(live, recording)
        # A call's bad keywords surface a few frames below the line that passed them.
        for frame, described in zip(live[-FRAMES_WITH_LOCALS:], frames[-FRAMES_WITH_LOCALS:]):
            described.batch_uses = list(batch_uses(frame, recording.latest)) if recording.latest else []
    return raised


def record_failure(recording: Recording, error: BaseException, how: str) -> None:
    """Several hooks may see one exception, and only the first records it."""
    if recording.is_new("failure", id(error), id(type(error))):
        recording.event(describe_failure(error, how, recording))
        recording.write_now(WRITE_SECONDS)  # after an error on a device, NCCL aborts the process before it can exit


def end_recording(recording: Recording, error: BaseException | None = None) -> None:
    # A script may have replaced sys.excepthook, but Python keeps its uncaught exception all the same.
    interactive = hasattr(sys, "ps1") or "IPython" in sys.modules or "pytest" in sys.modules
    error = error or (None if interactive else getattr(sys, "last_value", None))
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        record_failure(recording, error, "uncaught")
    guard.attempt(read_written, recording)
    recording.close()

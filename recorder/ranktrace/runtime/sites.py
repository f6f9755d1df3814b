"""Finds the line of the user's own code that led to a call."""

import functools
import os
import sys
from types import FrameType

RECORDER_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_file_name = functools.cache(os.path.basename)


def is_recorder(path: str) -> bool:
    return path.startswith(RECORDER_FOLDER)


@functools.cache
def is_library(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path
    # A console script only calls into a library.
    folder, name = os.path.split(path)
    is_launcher = (os.path.basename(folder) == "bin" and not name.endswith(".py")) or folder.endswith(".exe")
    return installed or is_launcher or path.startswith((RECORDER_FOLDER, _STANDARD_LIBRARY, "<frozen"))


def caller(skip: tuple[str, ...] = ()) -> FrameType | None:
    """The nearest frame outside the recorder and outside the modules whose names start with one of `skip`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_recorder(frame.f_code.co_filename) or (skip and module_of(frame).startswith(skip))):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__") or "" if frame else ""


def user_site(nearest: FrameType | None = None, skip: str = "torch.") -> str:
    """`file.py:line` of the nearest frame that is in no installed library, or else in neither torch nor `skip`."""
    frame = nearest or caller()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is not None:
        return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"
    if (frame := caller(("torch.", skip)) or nearest) is None:
        return ""
    # Many libraries have a `trainer.py`.
    package, is_inside, _ = module_of(frame).partition(".")
    return f"{f'{package}/' if is_inside else ''}{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"

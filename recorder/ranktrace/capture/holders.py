"""Finds the batch that a loop with no loader made: the dict, among its callers' variables, that holds the input."""

import inspect
import sys
from types import FrameType
from typing import Any

import torch

from ranktrace.runtime.sites import is_library, is_recorder

MOST_CALLERS = 4
MOST_FIELDS = 32


def _dicts_of(frame: FrameType) -> list[dict[Any, Any]]:
    variables = frame.f_locals
    found = [value for value in list(variables.values()) if type(value) is dict and 1 < len(value) <= MOST_FIELDS]
    # Before Python 3.13 that is a copy which the frame keeps, and with it whatever the job deletes later. Its
    # references are the frame's, this function's and the argument's, unless the job holds its own `locals()`.
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(variables) <= 3:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            variables.pop(name, None)
    return found


def fields_beside(given: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors of its shape that one dict holds together with it, itself included. Masks may be among them."""
    frame: FrameType | None = sys._getframe(1)
    callers = 0
    while frame is not None and callers < MOST_CALLERS:
        path = frame.f_code.co_filename
        if not is_recorder(path) and not is_library(path):
            callers += 1
            for holder in _dicts_of(frame):
                tensors = {key: own for key, own in holder.items() if type(key) is str and type(own) is torch.Tensor}
                if any(own is given for own in tensors.values()):
                    alike = {key: own for key, own in tensors.items() if not own.is_nested and own.shape == given.shape}
                    if len(alike) > 1:
                        return alike
        frame = frame.f_back
    return {}

"""Hooks on torch itself. Each module watches one part of it."""

import importlib
from types import ModuleType

from ranktrace import state

_MODULES = ("exits", "loader", "fetch", "model", "collectives", "saving")


def install(torch: ModuleType) -> None:
    for name in _MODULES:
        state.attempt(importlib.import_module(f"ranktrace.hooks.{name}").install, torch)

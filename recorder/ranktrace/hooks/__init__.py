"""Hooks on torch itself. Each module watches one part of it."""

from types import ModuleType

from ranktrace.runtime import patching

_MODULES = ("exits", "loader", "fetch", "model", "collectives", "saving")


def install(torch: ModuleType) -> None:
    for name in _MODULES:
        patching.install(f"hooks.{name}:install", torch)

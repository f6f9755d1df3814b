"""Facts about the job's objects, kept beside them so that their state, pickles and lifetimes do not change."""

import functools
import weakref
from typing import Any, Generic, TypeVar

Fact = TypeVar("Fact")

_identity = object.__hash__  # as distinct as `id`, which calls every audit hook


class SideTable(Generic[Fact]):
    """Keyed by identity, because datasets and metrics redefine equality."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Fact]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def get(self, owner: object) -> Fact | None:
        entry = self._entries.get(_identity(owner))
        return entry[1] if entry else None

    def set(self, owner: object, fact: Fact) -> Fact:
        # One that cannot be watched is not held either, which would keep it alive.
        if type(owner).__weakrefoffset__:
            key = _identity(owner)
            # When the owner dies, the reference is passed as the default of `pop`.
            self._entries[key] = (weakref.ref(owner, functools.partial(self._entries.pop, key)), fact)
        return fact

    def forget(self, owner: object) -> None:
        self._entries.pop(_identity(owner), None)

    def clear(self) -> None:
        self._entries.clear()

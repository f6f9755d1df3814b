"""Facts about the job's objects, kept beside them so that their state, pickles and lifetimes do not change."""

import contextlib
import weakref
from typing import Any, Generic, TypeVar

Fact = TypeVar("Fact")


class SideTable(Generic[Fact]):
    """Keyed by identity, because datasets and metrics redefine equality."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Fact]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def get(self, owner: object) -> Fact | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def set(self, owner: object, fact: Fact) -> Fact:
        key, entries = id(owner), self._entries
        with contextlib.suppress(TypeError):  # it cannot be watched, and holding it would keep it alive
            entries[key] = (weakref.ref(owner, lambda _: entries.pop(key, None)), fact)
        return fact

    def forget(self, owner: object) -> None:
        self._entries.pop(id(owner), None)

    def clear(self) -> None:
        self._entries.clear()

"""Facts about the job's objects, kept beside them so that their state, pickles and lifetimes do not change."""

import weakref
from typing import Any, Generic, TypeVar

Fact = TypeVar("Fact")


class SideTable(Generic[Fact]):
    """Keyed by identity, because datasets and metrics redefine equality."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Fact]] = {}

    def get(self, owner: object) -> Fact | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def set(self, owner: object, fact: Fact) -> Fact:
        key, entries = id(owner), self._entries
        try:
            entries[key] = (weakref.ref(owner, lambda _: entries.pop(key, None)), fact)
        except TypeError:
            # A plain list cannot be watched. Holding it keeps its id from being reused; only the last few are held.
            held = [other for other, (holder, _) in entries.items() if not isinstance(holder, weakref.ref)]
            for other in held[:-3]:
                del entries[other]
            entries[key] = (owner, fact)
        return fact

"""Reads the declaration of an event, or of a part of one."""

import dataclasses
import functools
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from ranktrace.format.tables import Privacy


class Key(NamedTuple):
    type: Any
    privacy: Privacy
    default: Any  # `dataclasses.MISSING` for a key that is required

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING


@functools.cache
def keys_of(declaration: Any) -> dict[str, Key]:
    hints, keys = get_type_hints(declaration, include_extras=True), {}
    for field in dataclasses.fields(declaration):
        hint = hints[field.name]
        marks = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        privacy = next((mark for mark in marks if isinstance(mark, Privacy)), None)
        if privacy is None:
            raise TypeError(f"{declaration.__name__}.{field.name} does not declare its privacy")
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        keys[field.name] = Key(hint, privacy, default)
    return keys

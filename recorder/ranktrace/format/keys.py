"""Reads the declaration of an event, or of a part of one."""

import functools
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from ranktrace.format.privacy import Privacy


class Key(NamedTuple):
    type: Any
    privacy: Privacy
    is_required: bool


@functools.cache
def keys_of(declaration: Any) -> dict[str, Key]:
    keys = {}
    for name, hint in get_type_hints(declaration, include_extras=True).items():
        marks = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        privacy = next((mark for mark in marks if isinstance(mark, Privacy)), None)
        if privacy is None:
            raise TypeError(f"{declaration.__name__}.{name} does not declare its privacy")
        keys[name] = Key(hint, privacy, name in declaration.__required_keys__)
    return keys

"""Turns JSON into the event that the format declares, and refuses a damaged or forged one."""

import dataclasses
import functools
import json
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ranktrace.format.events import KINDS, Event, ProcessInfo, Raised
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.keys import keys_of

Reader = Callable[[Any], Any]

_ANY_INTEGER = range(-(2**63), 2**64)


class WrongKeyError(Exception):
    """An event lacks the key that is named, or its value cannot be right."""


def parse_json(text: str | bytes | None, where: str) -> dict[str, Any]:
    if text is not None and len(text) > limits.LARGEST_JSON:
        raise RanktraceError(f"{where} is damaged: it holds more than {limits.LARGEST_JSON // limits.MIB} MiB of JSON")
    try:
        value = json.loads(text or "")
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, dict):
        raise RanktraceError(f"{where} is damaged: it holds JSON that is broken or nested too deeply")
    return value


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError
    return value


def _integer(allowed: range, value: Any) -> int:
    if _checked(value, int) not in allowed:
        raise ValueError
    return value


def _either(kinds: tuple[Any, ...]) -> Reader:
    other = next((kind for kind in kinds if kind not in (NoneType, bool)), bool)
    read = _reader(other)
    return lambda value: value if type(value) in kinds and type(value) is not other else read(value)


def _reader(hint: Any) -> Reader:
    origin, inside = get_origin(hint), get_args(hint)
    if origin is Annotated:
        allowed = next((mark for mark in inside[1:] if isinstance(mark, range)), None)
        return _reader(inside[0]) if allowed is None else functools.partial(_integer, allowed)
    if hint is int:
        return functools.partial(_integer, _ANY_INTEGER)
    if hint is float:
        return lambda value: _checked(value, int, float)
    if dataclasses.is_dataclass(hint):
        return lambda value: _built(hint, _checked(value, dict))
    if origin is None:
        return lambda value: _checked(value, hint)
    if origin in (Union, UnionType):
        return _either(inside)
    readers = [_reader(each) for each in inside]
    if origin is dict:
        return lambda value: {key: readers[1](item) for key, item in _checked(value, dict).items()}
    if origin is list:
        return lambda value: list(map(readers[0], _checked(value, list)))
    # A tuple, which JSON holds as a list.
    return lambda value: tuple(read(item) for read, item in zip(readers, _checked(value, list), strict=True))


@functools.cache
def _readers_of(declaration: Any) -> list[tuple[str, bool, Reader]]:
    return [(name, key.is_required, _reader(key.type)) for name, key in keys_of(declaration).items()]


def _built(declaration: Any, keys: dict[str, Any]) -> Any:
    values = {}
    for name, is_required, read in _readers_of(declaration):
        try:
            if is_required or name in keys:
                values[name] = read(keys[name])
        except KeyError, ValueError, WrongKeyError:
            raise WrongKeyError(name) from None
    return declaration(**values)


def read_event[Kind: Event](declaration: type[Kind], keys: dict[str, Any]) -> Kind:
    """Keys that a later release added are passed over."""
    event = _built(declaration, keys)
    if isinstance(event, ProcessInfo) and (event.rank or 0) >= event.world:
        raise WrongKeyError("world")
    if isinstance(event, Raised) and event.how != "fetch" and not event.type:
        raise WrongKeyError("type")
    return event


def parse_event[Kind: Event](kind: type[Kind], text: str, path: str) -> Kind:
    try:
        return read_event(kind, parse_json(text, path))
    except WrongKeyError as key:
        raise RanktraceError(f"{path} is damaged: a `{KINDS[kind]}` event has no possible `{key}`") from None


def changed[Kind: Event](event: Kind, **keys: Any) -> Kind:
    """A copy with other values for some keys."""
    copy = object.__new__(type(event))
    vars(copy).update(vars(event), **keys)
    return copy

"""Tests each event against its declaration, so that a damaged or forged one is refused before any rule meets it."""

import functools
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, is_typeddict

from ranktrace.format.events import EVENTS
from ranktrace.format.keys import keys_of

Test = Callable[[Any], bool]

_ANY_INTEGER = range(-(2**63), 2**64)
_ABSENT = object()


def _is_integer(allowed: range) -> Test:
    return lambda value: type(value) is int and value in allowed


def _compile(hint: Any) -> Test:
    origin, inside = get_origin(hint), get_args(hint)
    if origin is Annotated:
        allowed = next((mark for mark in inside[1:] if isinstance(mark, range)), None)
        return _compile(inside[0]) if allowed is None else _is_integer(allowed)
    if hint is int:
        return _is_integer(_ANY_INTEGER)
    if hint is float:
        return lambda value: type(value) in (int, float)
    if is_typeddict(hint):
        return lambda value: type(value) is dict and _misfit(value, hint) is None
    if origin is None:
        return lambda value: type(value) is hint
    tests = [_compile(each) for each in inside]
    if origin in (Union, UnionType):
        first, second = tests
        return lambda value: first(value) or second(value)
    if origin is dict:
        return lambda value: type(value) is dict and all(map(tests[1], value.values()))
    if origin is list:
        return lambda value: type(value) is list and all(map(tests[0], value))
    # A tuple, which JSON holds as a list.
    return lambda value: (
        type(value) is list and len(value) == len(tests) and all(test(item) for test, item in zip(tests, value))
    )


@functools.cache
def _tests_of(declaration: Any) -> list[tuple[str, bool, Test]]:
    return [(name, key.is_required, _compile(key.type)) for name, key in keys_of(declaration).items()]


def _misfit(event: dict[str, Any], declaration: Any) -> str | None:
    for name, is_required, test in _tests_of(declaration):
        value = event.get(name, _ABSENT)
        if is_required if value is _ABSENT else not test(value):
            return name
    return None


def wrong_key(kind: str, event: dict[str, Any]) -> str | None:
    """The first key that an event lacks, or whose value cannot be right."""
    if kind in EVENTS and (key := _misfit(event, EVENTS[kind])):
        return key
    if kind == "process" and (event["rank"] or 0) >= event["world"]:
        return "world"
    if kind == "failure" and event["how"] != "fetch":
        return next((key for key in ("type", "signs", "frames") if key not in event), None)
    return None

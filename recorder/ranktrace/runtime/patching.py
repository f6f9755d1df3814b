"""Wraps a library's functions so that the recorder can watch a call but cannot change or break it."""

import importlib
import sys
from collections.abc import Callable, Generator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ranktrace.runtime import guard, stacks, state
from ranktrace.runtime.disguise import disguised, uncounted


class Outcome(NamedTuple):
    result: Any
    error: BaseException | None


# A watcher gets the recording and the call's arguments, and yields once to let the call run.
Watch = Generator[None, Outcome, None]
Watcher = Callable[..., Watch | None]

_WRAPPER_CODE: dict[int, CodeType] = {}  # by id, because two functions' code may compare equal
_skip_code: Callable[[CodeType], None] | None = None
_set_eval_frame: Callable[[Any], Any] | None = None
is_compiling: Callable[[], bool] = bool  # always False, until dynamo is imported


def hide_from_dynamo(eval_frame: ModuleType) -> None:
    """Keep torch.compile from compiling the recorder, or from sharing one cache between all wrapped calls."""
    global _skip_code, _set_eval_frame, is_compiling
    torch = sys.modules["torch"]
    is_compiling = torch.compiler.is_dynamo_compiling
    _set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    _skip_code = eval_frame.skip_code
    for code in _WRAPPER_CODE.values():
        eval_frame.skip_code(code)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that stands between the job and a library."""
    uncounted(function)
    if id(function.__code__) not in _WRAPPER_CODE:
        _WRAPPER_CODE[id(function.__code__)] = function.__code__
        if _skip_code is not None:
            _skip_code(function.__code__)
    return function


def replace(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]], *also: Any) -> None:
    """Put `wrap(original)` in place of `owner.name`, and of the same object where `also` re-exports it."""
    original = getattr(owner, name, None)
    if original is None:
        guard.missing_hooks.append(f"{getattr(owner, '__name__', owner)}.{name}")
        return
    wrapper = stand_in(wrap(original), original)
    for holder in (owner, *also):
        if holder is owner or getattr(holder, name, None) is original:
            setattr(holder, name, wrapper)


def stand_in(wrapper: Callable[..., Any], original: Any) -> Any:
    """`wrapper`, as neither the job nor torch.compile can tell it from `original`."""
    front = disguised(uncompiled(wrapper), original)
    uncompiled(front if type(front) is FunctionType else type(front).__call__)
    return front


def install(name: str, module: ModuleType) -> None:
    """Load `module:function` of this package, and run the function, if any. One that fails leaves hooks missing."""
    home, function = name.split(":")
    try:
        loaded = importlib.import_module(f"ranktrace.{home}")
        stacks.declare(getattr(loaded, "STACK", stacks.Stack()))
        if function:
            getattr(loaded, function)(module)
    except Exception as error:
        guard.missing_hooks.append(home)
        guard.warn_once(f"{home} does not fit this version of {module.__name__} ({error!r})")


def watch(owner: Any, name: str, watcher: Watcher, *also: Any) -> None:
    """Run `watcher` around every call of `owner.name`. One that does not yield runs only before the call."""

    def wrap(original: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or state.recording is None:
                return original(*args, **kwargs)
            return watched_call(watcher, original, args, kwargs)

        return wrapper

    replace(owner, name, wrap, *also)


@uncompiled
def without_compiler(function: Callable[..., Any], *args: Any) -> None:
    """Between two graphs of a compiled function, torch.compile would try its hand at every frame."""
    set_eval_frame = _set_eval_frame
    compiler = set_eval_frame(None) if set_eval_frame else None
    try:
        function(*args)
    finally:
        if set_eval_frame and compiler is not None:
            set_eval_frame(compiler)


@uncompiled
def watched_call(watcher: Watcher, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watching = _resume(watcher, None, (args, kwargs))
    if watching is None:
        return original(*args, **kwargs)
    try:
        result = original(*args, **kwargs)
    except BaseException as error:
        _resume(watcher, watching, (None, error))
        raise
    _resume(watcher, watching, (result, None))
    return result


@uncompiled
def _resume(watcher: Watcher, watching: Watch | None, pair: tuple[Any, Any]) -> Watch | None:
    """Start a watcher with (args, kwargs), or finish it with (result, error). Returns it if it yielded."""
    set_eval_frame = _set_eval_frame
    compiler = set_eval_frame(None) if set_eval_frame else None
    try:
        if watching is not None:
            watching.send(tuple.__new__(Outcome, pair))
        elif (watching := watcher(state.recording, *pair[0], **pair[1])) is not None:
            next(watching)
            return watching
    except StopIteration:
        pass
    except Exception as error:
        guard.report_fault(getattr(watcher, "__name__", "a hook"), error)
    finally:
        if set_eval_frame and compiler is not None:
            set_eval_frame(compiler)
    return None

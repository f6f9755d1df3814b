"""Makes a wrapper look like the function that it wraps, to `inspect`, to `__code__` and to `warnings`.

Jobs choose their options by what a function seems to accept. `functools.wraps` satisfies only `inspect.signature`, so
the wrapper gets a front with the original's very parameters. The front is a real function, and not a proxy, because
torch.compile and pickle treat only those as they treat the original.
"""

import functools
import inspect
import linecache
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import wrapt

from ranktrace.runtime.sites import RECORDER_FOLDER

Function = TypeVar("Function", bound=Callable[..., Any])

# `warnings` does not count frames whose file name holds both of these words, so a warning names the wrapper's caller.
_UNCOUNTED_FILE = f"{RECORDER_FOLDER}<wrapper, skipped like importlib._bootstrap>"
# Many files share that name. Without this entry, a traceback would quote its lines from whichever it met first.
linecache.cache[_UNCOUNTED_FILE] = (0, None, [], _UNCOUNTED_FILE)
_KIND_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


def uncounted(function: Function) -> Function:
    """Keep a function that stands between the job and a library out of a warning's `stacklevel`."""
    if function.__code__.co_filename != _UNCOUNTED_FILE:
        function.__code__ = _uncounted_code(function.__code__)
    return function


@functools.cache
def _uncounted_code(code: CodeType) -> CodeType:
    return code.replace(co_filename=_UNCOUNTED_FILE)


class _Native(wrapt.ObjectProxy):
    """Stands in for a function that is written in C. Unlike a Python function, it does not bind as a method."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        super().__init__(original)
        self._self_wrapper = wrapper

    @uncounted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __copy__(self) -> "_Native":
        return self

    def __deepcopy__(self, memo: Any) -> "_Native":
        return self

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _NativeMethod(_Native):
    """For one that does bind, as numpy's functions and the methods of pybind11 do."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def _form(code: CodeType) -> tuple[Any, ...]:
    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
    return code.co_varnames, counts, code.co_flags & _KIND_FLAGS


def _front_source(code: CodeType, defaults: int) -> str:
    """A function with the parameters and local names of `code`, which passes every argument on."""
    positional, rest, keywords = code.co_varnames[: code.co_argcount], *inspect.getargs(code)[1:]
    keyword_only = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    parameters = list(positional)
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if rest or keyword_only:
        parameters += [f"*{rest or ''}", *keyword_only]

    # Options go by name where they can, so that a watcher finds them in one place.
    by_place = len(positional) if rest else max(len(positional) - defaults, code.co_posonlyargcount)
    arguments = list(positional[:by_place])
    if rest:
        arguments.append(f"*{rest}")
    arguments += [f"{name}={name}" for name in (*positional[by_place:], *keyword_only)]
    if keywords:
        parameters.append(f"**{keywords}")
        arguments.append(f"**{keywords}")

    call = f"_ranktrace_wrapper({', '.join(arguments)})"
    if code.co_flags & inspect.CO_GENERATOR:
        call = f"(yield from {call})"
    # The last line never runs. It only gives the front the same `co_varnames`.
    return (
        "def enclose(_ranktrace_wrapper):\n"
        f"    def front({', '.join(parameters)}):\n"
        f"        return {call}\n"
        f"        {' = '.join([*code.co_varnames, 'None'])}\n"
        "    return front\n"
    )


@functools.cache
def _front_code(source: str) -> CodeType:
    made: dict[str, Any] = {}
    exec(compile(source, _UNCOUNTED_FILE, "exec"), made)
    return made["enclose"](None).__code__


def _front(original: FunctionType, wrapper: Callable[..., Any]) -> FunctionType:
    source = _front_source(original.__code__, len(original.__defaults__ or ()))
    return FunctionType(_front_code(source), original.__globals__, closure=(CellType(wrapper),))


def disguised(wrapper: Callable[..., Any], original: Any) -> Any:
    """What to put in the place of `original`, so that its calls go to `wrapper`."""
    uncounted(wrapper)
    if not isinstance(original, FunctionType):
        return (_NativeMethod if hasattr(type(original), "__get__") else _Native)(original, wrapper)
    fits = _form(wrapper.__code__) == _form(original.__code__)
    front: Any = functools.wraps(original)(wrapper if fits else _front(original, wrapper))
    front.__code__ = front.__code__.replace(co_name=original.__code__.co_name)
    front.__wrapped__ = getattr(original, "__wrapped__", original)  # `inspect.getsource` follows this
    front.__defaults__, front.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    front.__prepare_scriptable__ = lambda: original  # TorchScript compiles the original instead
    return front

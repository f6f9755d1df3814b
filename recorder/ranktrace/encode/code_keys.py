"""Tells which keys of a batch the job's code spells out. The others may be data, such as the names of people."""

import functools
import linecache
import re
import sys
from collections.abc import Iterable
from typing import Any

# As the key of a dict, as a subscript, as a keyword, and as an attribute.
_KEY = re.compile(r"""["'](\w+)["']:|[\w\])]\[["'](\w+)["']\]|[(,]\s*(\w+)=|\bself\.(\w+)""")


def files_of(*objects: Any) -> tuple[str, ...]:
    """The main script, and the files that define these functions, or the classes of these objects."""
    modules = ["__main__", *(type(each).__module__ for each in objects)]
    files = [getattr(sys.modules.get(name), "__file__", None) for name in modules]
    files += [each.__code__.co_filename for each in objects if type(each) is type(files_of)]
    return tuple(dict.fromkeys(file for file in files if isinstance(file, str) and file.endswith(".py")))


@functools.cache
def _keys_of(file: str) -> frozenset[str]:
    return frozenset(found[found.lastindex or 0] for found in _KEY.finditer("".join(linecache.getlines(file))))


def keys_in_code(paths: Iterable[str], files: tuple[str, ...]) -> list[str]:
    keys = {key for path in paths for key in path.split(".") if key.isidentifier()}
    return sorted(key for key in keys if any(key in _keys_of(file) for file in files))

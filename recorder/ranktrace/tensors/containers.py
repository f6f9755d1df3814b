"""Opens any container into named fields, without running code of the job's own."""

import dataclasses
from collections import UserDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

MOST_FIELDS = 64
MOST_DEPTH = 4
_LONGEST_TUPLE = 16  # a longer list holds data, not fields
_SCALARS = (str, bytes, int, float, bool, type(None))


def mapping_of(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or of the wrapper that tokenizers return."""
    if isinstance(value, UserDict):
        value = vars(value).get("data")
    return value if isinstance(value, dict) else None


def attributes_of(value: Any) -> dict[str, Any]:
    is_function = callable(value) and not hasattr(type(value), "__len__") and not dataclasses.is_dataclass(value)
    if is_function or isinstance(value, (type, ModuleType)):
        return {}
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        names = getattr(type(value), "__slots__", ()) if dataclasses.is_dataclass(value) else ()
        return {name: getattr(value, name, None) for name in names}


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") and hasattr(type(value), "ndim")


def _holds_samples(items: list[Any] | tuple[Any, ...], samples: int | None) -> bool:
    """Whether a list has one entry a sample, as opposed to one entry a field."""
    if len(items) != samples or len(set(map(type, items))) > 1:
        return False
    if is_array(items[0]):
        alike = len({item.ndim for item in items}) == 1
        return alike and not all(item.ndim and item.shape[0] == samples for item in items)
    return mapping_of(items[0]) is not None


def entries_of(value: Any, samples: int | None = None) -> tuple[str, Any] | None:
    """A container's kind and its (name, value) pairs, or None if the value is a field."""
    if (mapping := mapping_of(value)) is not None:
        return "dict", dict.items(mapping)
    if isinstance(value, tuple) and hasattr(type(value), "_fields"):
        return "namedtuple", zip(type(value)._fields, value)  # type: ignore[attr-defined]
    if isinstance(value, (list, tuple)):
        if type(value) not in (list, tuple):  # a subclass may have methods of its own
            value = list.copy(value) if isinstance(value, list) else tuple.__getitem__(value, slice(None))
        is_data = len(value) > _LONGEST_TUPLE or all(
            isinstance(item, _SCALARS) or (type(item) is list and not _has_arrays(item)) for item in value
        )
        if is_data or _holds_samples(value, samples):
            return None
        return "list" if isinstance(value, list) else "tuple", enumerate(value)
    if isinstance(value, _SCALARS) or is_array(value):
        return None
    attributes = attributes_of(value)
    if Mapping in type(value).__mro__:  # a mapping of the job's own, read from within
        stores = [item for item in attributes.values() if type(item) is dict and item]
        if len(stores) == 1:
            return "dict", stores[0].items()
    if any(map(is_array, attributes.values())) or (attributes and dataclasses.is_dataclass(value)):
        return "object", attributes.items()
    # A graph keeps its tensors in a mapping of its own.
    stores = [item for item in attributes.values() if Mapping in type(item).__mro__]
    found = entries_of(stores[0]) if len(stores) == 1 else None
    return ("object", found[1]) if found and any(is_array(item) for _, item in found[1]) else None


def _has_arrays(items: list[Any]) -> bool:
    return bool(items) and not isinstance(items[0], (*_SCALARS, list))


def _is_field(item: Any) -> bool:
    """A quick test for the commonest fields. What fails it may be a field all the same."""
    kind = type(item)
    if kind is list:
        return bool(item) and type(item[0]) is int and type(item[-1]) is int
    return kind is int or kind is str or is_array(item)


def flatten(value: Any, samples: int | None = None) -> tuple[dict[str, str], dict[str, Any]]:
    """The kind of each container and the value of each field, by dotted path. The outermost path is ""."""
    if type(value) is dict and len(value) < MOST_FIELDS:  # the usual sample or batch: flat, and named by strings
        for key, item in value.items():
            if type(key) is not str or not _is_field(item):
                break
        else:
            return {"": "dict"}, value.copy()
    containers: dict[str, str] = {}
    fields: dict[str, Any] = {}
    _walk(value, "", 0, samples, containers, fields)
    return containers, fields


def _walk(
    value: Any, path: str, depth: int, samples: int | None, containers: dict[str, str], fields: dict[str, Any]
) -> None:
    found = entries_of(value, samples) if depth < MOST_DEPTH else None
    if found is None:
        fields[path] = value
        return
    containers[path], entries = found
    for key, item in entries:
        if len(fields) + len(containers) >= MOST_FIELDS:
            return
        name = key if isinstance(key, (str, int)) else type(key).__name__
        inner = f"{path}.{name}" if path else str(name)
        if _is_field(item):
            fields[inner] = item
        else:
            _walk(item, inner, depth + 1, samples, containers, fields)


def leaf_name(path: str) -> str:
    return path.rpartition(".")[2]

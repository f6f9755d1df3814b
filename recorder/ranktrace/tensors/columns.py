"""Reads what a job gathers or saves as columns with one row a sample. The analyzer uses those that match its rows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ranktrace.tensors.containers import is_array, mapping_of
from ranktrace.tensors.ring import ring
from ranktrace.tensors.snapshot import COPY_BYTES, MOST_ROWS, Snapshot, is_plain, take

MOST_COLUMNS = 16
MOST_KEYS = 2**17
_MOST_DEPTH = 3
_SMALL_BYTES, _MOST_JOINED = 2**15, 128


class Column(NamedTuple):
    path: str
    rows: int
    parts: Iterable[Snapshot]  # taken only as they are asked for, so that a long column is never held whole


def _take_rows(values: Any) -> Snapshot:
    """While a device is far behind, it sends only digests, and leaves the ring to values that must come whole."""
    is_large = isinstance(values, torch.Tensor) and values.is_cuda and values.nbytes > _SMALL_BYTES
    return take(values, 0) if is_large and not ring().has_room(2 * values.nbytes + COPY_BYTES) else take(values)


def joined_on_device(arrays: Iterable[Any]) -> Iterator[Any]:
    """The same rows in fewer arrays, since each copy from a device takes two calls of its driver."""

    def kind(array: Any) -> Any:
        is_small = type(array) is torch.Tensor and array.is_cuda and 0 < array.nbytes <= _SMALL_BYTES
        return (array.device, array.dtype, array.shape[1:]) if is_small and is_plain(array) else None

    for shared, group in itertools.groupby(arrays, kind):
        if shared is None:
            yield from group
        while shared is not None and (some := list(itertools.islice(group, _MOST_JOINED))):
            yield torch.cat([each.detach() for each in some])


def _parts_of(values: Any) -> Iterator[Snapshot]:
    if len(values) <= MOST_ROWS and not isinstance(values, range):
        yield _take_rows(values)
        return
    for start in range(0, len(values), MOST_ROWS):
        part = values[start : start + MOST_ROWS]
        yield _take_rows(np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part)


def _parts_of_all(arrays: Iterable[Any]) -> Iterator[Snapshot]:
    return (part for array in joined_on_device(arrays) for part in _parts_of(array))


def array_column(path: str, array: Any) -> Column:
    if isinstance(array, torch.Tensor) and not is_plain(array):
        return Column(path, 0, ())
    return Column(path, len(array), _parts_of(array))


def columns_of(value: Any, path: str = "", depth: int = 0) -> Iterator[Column]:
    if depth > _MOST_DEPTH:
        return
    if (mapping := mapping_of(value)) is not None:
        if len(mapping) <= MOST_COLUMNS:
            for key, item in dict.items(mapping):
                if isinstance(key, str):
                    yield from columns_of(item, _inside(path, key), depth + 1)
        elif len(mapping) <= MOST_KEYS:  # a row for each id
            yield from columns_of(_as_ids(list(dict.keys(mapping))), _inside(path, "keys"), depth + 1)
            yield from columns_of(list(dict.values(mapping)), _inside(path, "values"), depth + 1)
    elif is_array(value):
        if value.ndim:
            yield array_column(path, value if isinstance(value, torch.Tensor) else np.asarray(value))
    elif isinstance(value, range):
        if value and max(abs(value.start), abs(value.stop)) < 2**62:
            yield array_column(path, value)
    elif isinstance(value, (list, tuple)) and value and len(value) <= MOST_ROWS:
        yield from _list_columns(value if type(value) is tuple else list(value), isinstance(value, tuple), path, depth)


def _as_ids(keys: list[Any]) -> list[Any]:
    """JSON writes a number as text where it is a key."""
    are_numbers = all(type(key) is str and key.isdecimal() and len(key) < 19 for key in keys)
    return list(map(int, keys)) if are_numbers else keys


def _inside(path: str, key: object) -> str:
    return f"{path}.{key}".lstrip(".")


def _holds_numbers(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return is_plain(item)
    return isinstance(item, (np.ndarray, np.generic)) and item.dtype.kind in "biuf"


def _holds_texts(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "U" and item.ndim == 1


def _list_columns(items: Sequence[Any], is_tuple: bool, path: str, depth: int) -> Iterator[Column]:
    if (whole := take(items)).has_content:
        yield Column(path, len(items), [whole])
        return
    if len(items) <= (MOST_COLUMNS if is_tuple else 2):
        for index, item in enumerate(items):
            yield from columns_of(item, _inside(path, index), depth + 1)
    if is_tuple:
        return
    keys: Sequence[Any] = ()
    if all(type(item) is dict and item.keys() == items[0].keys() for item in items):
        keys = [key for key in list(items[0])[:MOST_COLUMNS] if isinstance(key, str)]
    elif all(type(item) is tuple and len(item) == len(items[0]) for item in items):
        keys = range(len(items[0]) if len(items[0]) <= MOST_COLUMNS else 0)
    for key in keys:
        yield from columns_of([item[key] for item in items], _inside(path, key), depth + 2)

    # Either one array a batch, or one a sample.
    holds_numbers = all(map(_holds_numbers, items))
    if (holds_numbers and all(item.ndim for item in items)) or all(map(_holds_texts, items)):
        yield Column(f"{path}[]", sum(map(len, items)), _parts_of_all(items))
    if holds_numbers and sum(item.nbytes for item in items) <= 2**28:
        yield Column(f"{path}[*]", len(items), _parts_of_all(item[None] for item in items))

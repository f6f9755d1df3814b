"""Sees a fetch that edits a numpy array or a list of numbers that its dataset holds, also if it returns a copy.

These count no edits, as a tensor does, so a few samples' entries are summed up before and after their fetch.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from ranktrace.tensors.containers import MOST_FIELDS, attributes_of, flatten

LARGEST_ARRAY = 2**18  # elements
LONGEST_LIST = 64  # enough for boxes and key points
ROUNDING = 1e-3  # of an array's range: to normalise it again changes it by less
_COLUMNS = (list, tuple, np.ndarray)


class Summary(NamedTuple):
    """It stays as it is when points are shuffled in place, which does no harm."""

    size: int
    least: float
    mean: float
    most: float


def _is_watched(value: Any) -> bool:
    if type(value) is list:
        return 1 < len(value) <= LONGEST_LIST and all(type(item) in (int, float) for item in value)
    return type(value) is np.ndarray and value.dtype.kind in "iuf" and 1 < value.size <= LARGEST_ARRAY


def _summary(value: Any) -> Summary | None:
    if not _is_watched(value):
        return None
    array = np.asarray(value)
    with np.errstate(all="ignore"):
        return Summary(array.size, float(array.min()), float(array.mean(dtype=np.float64)), float(array.max()))


def _is_rewritten(before: Summary, after: Summary) -> bool:
    """A list that grows is left to the analyzer, which sees every sample's length."""
    tolerance = ROUNDING * (before.most - before.least)
    return before.size == after.size and any(abs(old - new) > tolerance for old, new in zip(before, after))


def _entries(dataset: Any, index: int) -> Iterator[tuple[str, Any]]:
    """What the dataset's own lists and arrays hold at a sample's index."""
    while type(dataset) is Subset and type(dataset.indices) in (*_COLUMNS, range) and index < len(dataset.indices):
        dataset, index = dataset.dataset, dataset.indices[index]
        if not isinstance(index, (int, np.integer)) or index < 0:  # a key
            return
    for name, column in list(attributes_of(dataset).items())[:MOST_FIELDS]:
        is_column = type(column) in _COLUMNS and getattr(column, "shape", None) != ()
        if is_column and index < len(column):
            for path, value in flatten(column[index])[1].items():
                yield f"{name}.{path}" if path else name, value


class StoredArrays:
    """Of one dataset. It keeps an entry alive only during a fetch."""

    def __init__(self) -> None:
        self._before: dict[tuple[int, str], tuple[Any, Summary]] = {}
        self._is_fetching = False
        self._as_edited: dict[tuple[int, str], Summary] = {}
        self._buffers: set[tuple[int, str]] = set()  # they began as one value throughout, and so wait to be filled

    def before_fetch(self, dataset: Any, indices: list[int]) -> None:
        self._before = {}
        # Where a fetch gives no list of samples, nothing is compared, and every index would look new.
        was_compared, self._is_fetching = not self._is_fetching, True
        for index in indices if was_compared else ():
            for path, value in _entries(dataset, index) if index >= 0 else ():
                if (index, path) in self._buffers or (summary := _summary(value)) is None:
                    continue
                if summary.least == summary.most:
                    self._buffers.add((index, path))
                else:
                    self._before[index, path] = value, summary

    def after_fetch(self) -> tuple[int, str] | None:
        """A sample and its entry that this fetch edited, going on from where its last fetch left it."""
        found, watched = None, self._before
        self._before, self._is_fetching = {}, False
        for key, (value, before) in watched.items():
            if (after := _summary(value)) is not None and _is_rewritten(before, after):
                if self._as_edited.get(key) == before:
                    found = key
                self._as_edited[key] = after
        return found

"""Sees which rows a dataset of the job's looks up for each sample. It may shuffle them, or swap one for another."""

from typing import Any

import numpy as np
import torch

from ranktrace.capture.datasets import rows_inside, watched_kinds
from ranktrace.encode.records import Fetched
from ranktrace.runtime import state
from ranktrace.runtime.disguise import uncounted

LARGEST_INDEXED_LIST = 2**18


def note_read(rows: Any, key: Any) -> None:
    """For the adapter of one of `watched_kinds`."""
    if state.thread.lookups is None:
        return
    watched, read = state.thread.lookups
    if rows is watched and isinstance(key, (int, np.integer)):
        read.append(int(key))


class WatchedDataset:
    """Stands in for a fetcher's dataset, where that wraps one whose reads an adapter reports."""

    def __init__(self, dataset: Any, rows: Any) -> None:
        self.dataset, self._rows = dataset, rows

    @classmethod
    def of(cls, dataset: Any) -> "WatchedDataset | None":
        inner = dataset
        while type(inner) is torch.utils.data.Subset:
            inner = inner.dataset
        rows = rows_inside(inner, tuple(watched_kinds))
        return None if rows is None else cls(dataset, rows)

    @uncounted
    def __getitem__(self, index: Any) -> Any:
        thread, read = state.thread, list[int]()
        thread.lookups = self._rows, read
        try:
            sample = self.dataset[index]
        except Exception:
            if thread.fetched is not None:
                thread.fetched.failed_lookup = read[-1] if read else -1
            raise
        finally:
            thread.lookups = None
        if thread.fetched is not None:
            thread.fetched.lookups.append((read[0], read[-1]) if read else (-1, -1))
        return sample


class ListedRows:
    """For a dataset that hands out the very items of a list that it holds."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows, self._hands_out_items = rows, False
        self._places: dict[int, int] | None = None

    @classmethod
    def of(cls, dataset: Any) -> "ListedRows | None":
        rows = rows_inside(dataset, (list,))
        # Equal numbers and short texts may be one object.
        is_listed = rows and len(rows) <= LARGEST_INDEXED_LIST and type(rows[0]) in (dict, list, tuple)
        return cls(rows) if is_listed else None

    def note(self, indices: list[int], samples: list[Any], fetched: Fetched) -> None:
        rows = self._rows
        are_own = [0 <= index < len(rows) and rows[index] is sample for index, sample in zip(indices, samples)]
        self._hands_out_items |= any(are_own)
        if all(are_own) or not self._hands_out_items:
            return
        self._places = self._places or {id(row): place for place, row in enumerate(rows)}
        places = [-1 if is_own else self._places.get(id(sample), -1) for is_own, sample in zip(are_own, samples)]
        fetched.others = [at if 0 <= at < len(rows) and rows[at] is own else -1 for at, own in zip(places, samples)]

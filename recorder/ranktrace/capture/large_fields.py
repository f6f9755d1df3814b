"""Digests images and other long rows where that does not hold up the step: beside the collator, or in a worker.

Every value is read. A sample of each row would be quicker, but would call two frames of one scene the same.
"""

import _thread
import math
import threading
from typing import Any

import numpy as np
import torch

from ranktrace.encode.records import Fetched
from ranktrace.format.digest import BLOCK_WORDS, LANES
from ranktrace.tensors.containers import flatten
from ranktrace.tensors.samples import is_readable
from ranktrace.tensors.snapshot import Digested, Snapshot, dtype_name, take

LARGE_BYTES = 4 * 2**20  # of one field of a batch


def is_large(value: Any, rows: tuple[int, ...] = ()) -> bool:
    """Whether a field is known only by its digests, as a matrix of integers is not. `rows` go before its shape."""
    if type(value) not in (torch.Tensor, np.ndarray) or not is_readable(value):
        return False
    shape = (*rows, *value.shape)
    may_be_tokens = len(shape) == 2 and "float" not in dtype_name(value.dtype)
    return value.nbytes * math.prod(rows) >= LARGE_BYTES and math.prod(shape[1:]) > LANES and not may_be_tokens


def digest_large_fields(batch: Any, fetched: Fetched) -> None:
    """In a worker, so that its rank does not even touch their memory."""
    for path, value in flatten(batch, fetched.count if fetched.is_read else None)[1].items():
        if path not in fetched.digested and is_large(value):
            fetched.digested[path] = take(value, 0)


def digested_earlier(fetched: Fetched, path: str, value: Any) -> Snapshot | None:
    """The digests that the fetch made of a field, if it is still as it was then."""
    known = fetched.digested.get(path)
    if known is None or known.shape != getattr(value, "shape", None):
        return None
    # A worker may hand over a buffer of its own, and fill it again before the job has read it.
    return known if fetched.is_stacked or take(value[:1], 0).digests()[0] == known.digests()[0] else None


class SideBySide:
    """A second thread digests samples while torch stacks them. That only reads them, and frees the GIL."""

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self._columns = columns
        self._digests = {path: np.zeros(len(rows), np.uint64) for path, rows in columns.items()}
        self._left = iter([(path, block) for path, rows in columns.items() for block in _blocks(rows)])  # for both
        self._error: Exception | None = None
        self._finished = threading.Event()
        _thread.start_new_thread(self._assist, ())

    @classmethod
    def begin(cls, samples: list[Any]) -> "SideBySide | None":
        """None if these samples have no large field."""
        first = flatten(samples[0])[1]
        paths = [path for path, own in first.items() if is_large(own, (len(samples),))]
        if not paths:
            return None
        flat = [flatten(sample)[1] for sample in samples]
        columns = {path: [fields.get(path) for fields in flat] for path in paths}
        alike = {path: rows for path, rows in columns.items() if _are_alike(rows)}
        return cls(alike) if alike else None

    def _work(self) -> None:
        for path, block in self._left:
            rows = self._columns[path][block]
            stack = np.stack if type(rows[0]) is np.ndarray else torch.stack
            self._digests[path][block] = take(stack(rows) if len(rows) > 1 else rows[0][None], 0).digests()

    def _assist(self) -> None:
        try:
            self._work()
        except Exception as error:
            self._error = error
        finally:
            self._finished.set()

    def finish(self, fetched: Fetched) -> None:
        """The job gets its samples back only when nothing reads them."""
        try:
            self._work()
        finally:
            self._finished.wait()
        columns, self._columns = self._columns, {}
        if self._error is not None:
            raise self._error
        for path, rows in columns.items():
            fetched.digested[path] = Digested(
                (len(rows), *rows[0].shape), dtype_name(rows[0].dtype), self._digests[path]
            )


def _blocks(rows: list[Any]) -> list[slice]:
    step = max(1, BLOCK_WORDS // math.prod(rows[0].shape))
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _are_alike(rows: list[Any]) -> bool:
    first = rows[0]
    return all(
        type(row) is type(first)
        and (row.dtype, row.shape) == (first.dtype, first.shape)
        and is_large(row, (len(rows),))
        for row in rows
    )

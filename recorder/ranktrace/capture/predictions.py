"""Digests rows on their way to a result: model outputs, gathered tensors, and what is finally saved."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ranktrace.format.digest import digest_rows
from ranktrace.runtime.sites import user_site
from ranktrace.runtime.writer import Output
from ranktrace.tensors.columns import MOST_COLUMNS, Column, columns_of
from ranktrace.tensors.containers import flatten
from ranktrace.tensors.snapshot import COPY_BYTES, Snapshot

if TYPE_CHECKING:
    from ranktrace.runtime.recording import Recording

# A column that is far longer than the samples could fill holds pixels or weights, and would only swell the trace.
SHORT_COLUMN = 1024  # rows; always recorded
FREE_ROWS, ROWS_A_SAMPLE = 2**18, 64  # for longer columns of each kind, in all
PART_BYTES = 256  # a guess at the Python objects of one snapshot
RANKED_CLASSES = 3
SORTED_CLASSES = 16  # with more, picking the best three is quicker than sorting


def encode_values(jobs: list[Values]) -> Iterator[Output]:
    for job in jobs:
        for kind, name, digests in job.digests():
            yield "values", (kind, *job.place, job.owner, name, digests)


class Values:
    """A snapshot whose row digests go in the `values` table."""

    encoder = staticmethod(encode_values)

    def __init__(self, kind: str, place: tuple[int, int], owner: int, name: str, parts: list[Snapshot]) -> None:
        self.kind, self.place, self.owner, self.name, self.parts = kind, place, owner, name, parts
        self.size = sum(part.size for part in parts)
        self.index_limit = 0
        self.is_whole = True  # and not one block of a long column

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

    def digests(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """The kind, name and digests of each row of the table."""
        yield self.kind, self.name, np.concatenate([part.digests() for part in self.parts])
        if self.kind not in ("output", "result") or not self.is_whole or not all(part.has_array for part in self.parts):
            return
        if len({part.shape[1:] for part in self.parts}) > 1:
            return
        array = np.concatenate([np.atleast_1d(part.array()) for part in self.parts])
        if array.dtype.kind == "f" and array.size:
            views = _output_views(array) if self.kind == "output" else _result_views(array)
            for kind, suffix, view in views:
                yield kind, self.name + suffix, digest_rows(view)
        elif self.kind == "result" and _may_be_indices(array, self.index_limit):
            yield "result-index", self.name, array.astype(np.uint64)


def _may_be_indices(array: np.ndarray, limit: int) -> bool:
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        return False
    # Half of a column may be repeats, when two ranks evaluate everything.
    return 0 <= array.min() <= array.max() < limit and 2 * len(np.unique(array)) >= len(array)


def _has_classes(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.shape[-1] > 1


def _ranking(array: np.ndarray) -> np.ndarray:
    """Softmax and sigmoid keep the order of the classes."""
    if array.shape[-1] <= SORTED_CLASSES:
        return np.argsort(-array, axis=-1, kind="stable")[..., :RANKED_CLASSES]
    rest, best = array.copy(), []
    for _ in range(RANKED_CLASSES):
        best.append(rest.argmax(-1, keepdims=True))
        np.put_along_axis(rest, best[-1], -np.inf, -1)
    return np.concatenate(best, -1)


def _output_views(array: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """The decisions that a job may take from a model's scores, be they logits or probabilities."""
    if _has_classes(array):
        ranking = _ranking(array)
        yield "ranking", "", ranking
        yield "top", "", ranking[..., 0]
    if array.ndim <= 2:
        yield "top", ">0", array > 0
        if array.min() >= 0 and array.max() <= 1:
            yield "top", ">0.5", array > 0.5


def _result_views(array: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    if _has_classes(array):
        yield "result-ranking", "", _ranking(array)
    if array.min() >= 0 and array.max() <= 1 and array.ndim <= 2:
        yield "result-top", "", array > 0.5
    elif (array == np.rint(array)).all() and np.abs(array).max() < 2**31:  # classes, stored as floats
        yield "result-top", "", array.astype(np.int64)


def record_values(
    recording: Recording,
    kind: str,
    place: tuple[int, int],
    owner: int,
    name: str,
    parts: list[Snapshot],
    is_whole: bool = True,
) -> None:
    if parts and all(part.has_content for part in parts):
        job = Values(kind, place, owner, name, parts)
        job.index_limit, job.is_whole = recording.largest_dataset, is_whole
        recording.put(job, job.size + PART_BYTES * len(parts))


def _has_room(recording: Recording, kind: str, rows: int) -> bool:
    if rows <= SHORT_COLUMN:
        return True
    # Only these may hold the rows of every rank.
    ranks = recording.group_rank[1] if recording.group_rank and kind == "result" else 1
    if recording.counts["rows", kind] + rows > FREE_ROWS + ROWS_A_SAMPLE * ranks * recording.delivered_rows:
        return False
    recording.counts["rows", kind] += rows
    return True


def record_column(recording: Recording, kind: str, place: tuple[int, int], owner: int, column: Column) -> None:
    """A long column goes to the writer a block at a time, as several rows of the table."""
    if not _has_room(recording, kind, column.rows):
        return
    block: list[Snapshot] = []
    size, is_whole = 0, True
    for part in column.parts:
        size += part.size + PART_BYTES
        if block and size > COPY_BYTES:
            is_whole = False
            record_values(recording, kind, place, owner, column.path, block, is_whole)
            block, size = [], part.size
        block.append(part)
    record_values(recording, kind, place, owner, column.path, block, is_whole)


def tensors_in(value: Any, most: int) -> Iterator[tuple[str, torch.Tensor]]:
    """The first few tensors with rows, leaving out caches and the states of every layer."""
    fields = {"": value} if isinstance(value, torch.Tensor) else flatten(value)[1]
    found = [
        (path, field)
        for path, field in fields.items()
        if isinstance(field, torch.Tensor)
        and field.ndim
        and path.count(".") < 2
        and not path.startswith(("past_", "hidden_states.", "attentions."))
    ]
    return iter(found[:most])


def record_result(recording: Recording, name: str, how: str, value: Any) -> None:
    """Record something that was `saved`, `returned` by a library, `scored` by one, or `named` by the user."""
    if recording.latest is None:
        return
    number = recording.number("result") if how == "named" else None
    for column in itertools.islice(columns_of(value), MOST_COLUMNS):
        number = recording.number("result") if number is None else number
        record_column(recording, "result", recording.place, number, column)
    # Last, so that a trace that is cut off never shows a part of a result as all of it.
    if number is not None:
        recording.event("result", id=number, name=name, how=how, site=user_site(), place=recording.place)

"""Digests rows on their way to a result: model outputs, gathered tensors, and what is finally saved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ranktrace.containers import flatten, is_array, mapping_of
from ranktrace.digest import digest_rows
from ranktrace.sites import user_site
from ranktrace.snapshot import Digested, Snapshot, is_plain, take
from ranktrace.writer import Output

if TYPE_CHECKING:
    from ranktrace.recording import Recording

MOST_COLUMNS = 16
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

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

    def digests(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """The kind, name and digests of each row of the table."""
        yield self.kind, self.name, np.concatenate([part.digests() for part in self.parts])
        if self.kind not in ("output", "result") or not all(part.has_array for part in self.parts):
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
    recording: Recording, kind: str, place: tuple[int, int], owner: int, name: str, parts: list[Snapshot]
) -> None:
    if parts and all(part.has_content for part in parts):
        job = Values(kind, place, owner, name, parts)
        job.index_limit = recording.largest_dataset
        recording.put(job, job.size)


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


def columns_of(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, list[Snapshot]]]:
    """Each way to read a result as a column with one row a sample. The analyzer uses those that match its rows."""
    if depth > 3:
        return
    if (mapping := mapping_of(value)) is not None:
        if len(mapping) <= MOST_COLUMNS:
            for key, item in dict.items(mapping):
                if isinstance(key, str):
                    yield from columns_of(item, f"{path}.{key}".lstrip("."), depth + 1)
    elif is_array(value):
        if value.ndim:
            yield path, [take(value if isinstance(value, torch.Tensor) else np.asarray(value))]
    elif isinstance(value, range) and len(value[: 2**28 + 1]) <= 2**28:
        yield path, [take(np.arange(value.start, value.stop, value.step))]
    elif isinstance(value, (list, tuple)) and value:
        yield from _list_columns(list(value), isinstance(value, tuple), path, depth)


def _list_columns(items: list[Any], is_tuple: bool, path: str, depth: int) -> Iterator[tuple[str, list[Snapshot]]]:
    if (whole := take(items)).has_content:
        yield path, [whole]
        return
    if len(items) <= (MOST_COLUMNS if is_tuple else 2):
        for index, item in enumerate(items):
            yield from columns_of(item, f"{path}.{index}".lstrip("."), depth + 1)
    if is_tuple:
        return
    if all(type(item) is dict and item.keys() == items[0].keys() for item in items):
        yield from columns_of(
            {key: [item[key] for item in items] for key in list(items[0])[:MOST_COLUMNS]}, path, depth + 1
        )
    elif all(type(item) is tuple and len(item) == len(items[0]) for item in items):
        yield from columns_of(tuple(map(list, zip(*items))), path, depth + 1)
    elif all(
        isinstance(item, (np.ndarray, np.generic)) or isinstance(item, torch.Tensor) and is_plain(item)
        for item in items
    ):
        # Either one array a batch or one a sample.
        if all(item.ndim for item in items):
            yield f"{path}[]", _merged([take(item) for item in items])
        if sum(item.nbytes for item in items) <= 2**28:
            yield f"{path}[*]", _merged([take(item[None]) for item in items])


def _merged(parts: list[Snapshot]) -> list[Snapshot]:
    """Digest now what would be too much to queue."""
    if sum(part.size + 256 for part in parts) < 2**23 or not all(part.has_content and part.ready() for part in parts):
        return parts
    digests = np.concatenate([part.digests() for part in parts])
    return [Digested(digests.shape, parts[0].dtype, digests)]


def record_result(recording: Recording, name: str, how: str, value: Any) -> None:
    """Record something that was `saved`, `returned` by a library, `scored` by one, or `named` by the user."""
    if recording.latest is None:
        return
    columns = [column for column, _ in zip(columns_of(value), range(MOST_COLUMNS))]
    if columns or how == "named":
        number = recording.number("result")
        recording.event("result", id=number, name=name, how=how, site=user_site(), place=recording.place)
        for path, parts in columns:
            record_values(recording, "result", recording.place, number, path, parts)

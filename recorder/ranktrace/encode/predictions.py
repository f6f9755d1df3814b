"""Digests the rows of outputs and results, and the decisions that a job may take from them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.format.digest import digest_rows
from ranktrace.runtime.writer import Output
from ranktrace.tensors.snapshot import Snapshot

RANKED_CLASSES = 3
SORTED_CLASSES = 16  # with more, picking the best three is quicker than sorting
_MARK = np.zeros(1, np.uint64)  # for a row of the table that only says what a column is


def encode_values(jobs: list["Values"]) -> Iterator[Output]:
    for job in jobs:
        for kind, name, digests in job.digests():
            yield "values", (kind, *job.place, job.owner, name, digests)


@dataclass
class Values:
    """A snapshot whose row digests go in the `values` table."""

    kind: str
    place: tuple[int, int]
    owner: int
    name: str
    parts: list[Snapshot]
    is_whole: bool = True  # and not one block of a long column
    index_limit: int = 0
    encoder = staticmethod(encode_values)

    def __post_init__(self) -> None:
        self.size = sum(part.size for part in self.parts)

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

    def digests(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """The kind, name and digests of each row of the table."""
        yield self.kind, self.name, np.concatenate([part.digests() for part in self.parts])
        if self.kind == "result" and self.is_whole and all(part.dtype == "str" for part in self.parts):
            yield "result-text", self.name, _MARK
        if self.kind not in ("output", "result") or not self.is_whole or not all(part.has_array for part in self.parts):
            return
        if len({part.shape[1:] for part in self.parts}) > 1:
            return
        array = np.concatenate([np.atleast_1d(part.array()) for part in self.parts])
        if array.dtype.kind == "f" and array.size:
            views = _output_views(array) if self.kind == "output" else _result_views(array)
            if self.kind == "output" and self.parts[0].dtype in ("bfloat16", "float16"):
                views = itertools.chain(views, _rounded_views(array, self.parts[0].dtype))
            for kind, suffix, view in views:
                yield kind, self.name + suffix, digest_rows(view)
        elif self.kind == "result":
            if _is_counter(array):
                yield "result-counter", self.name, _MARK
            if _may_be_indices(array, self.index_limit):
                yield "result-index", self.name, array.astype(np.uint64)


def _is_counter(array: np.ndarray) -> bool:
    return array.ndim == 1 and array.dtype.kind in "iu" and len(array) > 1 and bool((np.diff(array) == 1).all())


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


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16":
        return values.astype(np.float16)
    # numpy has no bfloat16, which is the upper half of a float32, rounded to the nearest even.
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def _rounded_views(array: np.ndarray, dtype: str) -> Iterator[tuple[str, str, np.ndarray]]:
    """In 16 bits, a softmax or a sigmoid makes ties, and so other decisions than the scores would."""
    scores = array.astype(np.float32)
    with np.errstate(all="ignore"):
        chances = {"~sigmoid": _rounded(1 / (1 + np.exp(-scores)), dtype)}
        if _has_classes(array):
            powers = np.exp(scores - scores.max(-1, keepdims=True))
            chances["~softmax"] = _rounded(powers / powers.sum(-1, keepdims=True), dtype)
    for name, own in chances.items() if _has_classes(array) else ():
        yield "ranking", name, (ranking := _ranking(own))
        yield "top", name, ranking[..., 0]
    if array.ndim <= 2:
        yield "top", "~sigmoid>0.5", chances["~sigmoid"] > 0.5


def _result_views(array: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    if _has_classes(array):
        yield "result-ranking", "", _ranking(array)
    if array.min() >= 0 and array.max() <= 1 and array.ndim <= 2:
        yield "result-top", "", array > 0.5
    elif (array == np.rint(array)).all() and np.abs(array).max() < 2**31:  # classes, stored as floats
        yield "result-top", "", array.astype(np.int64)

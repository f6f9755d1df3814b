"""Resolves a loader's positions to root datasets and the indices in them, by arithmetic alone."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranktrace.side_table import SideTable


@dataclass(frozen=True, eq=False)
class Root:
    """A dataset whose indices name samples."""

    kind: str
    length: int | None
    ordinal: int  # among roots of this kind and length, so that ranks that build the same datasets agree
    processed: bool = False  # its rows were made from the user's rows, but not one for one

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "length": self.length, "ordinal": self.ordinal, "processed": self.processed}


@dataclass(frozen=True, eq=False)
class View:
    """Position p is index `indices[p]` of `roots[parts[p]]`. None stands for p itself, and for the only root."""

    roots: list[Root]
    length: int | None
    indices: np.ndarray | None = None
    parts: np.ndarray | None = None

    def resolve(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part and the root index of each position; the index is -1 for a position outside the view."""
        parts = np.zeros(len(positions), np.int16)
        if self.indices is None:
            return parts, positions
        inside = (positions >= 0) & (positions < len(self.indices))
        indices = np.full(len(positions), -1)
        indices[inside] = self.indices[positions[inside]]
        if self.parts is not None:
            parts[inside] = self.parts[positions[inside]]
        return parts, indices

    def select(self, positions: np.ndarray) -> "View":
        parts, indices = self.resolve(np.where(positions < 0, positions + (self.length or 0), positions))
        return View(self.roots, len(positions), indices, None if self.parts is None else parts)


_roots: SideTable[Root] = SideTable()
_ordinals: Counter[tuple[str, int | None]] = Counter()

# Adapters add functions that know a library's datasets.
resolvers: list[Any] = []


def new_root(kind: str, length: int | None, processed: bool = False) -> Root:
    _ordinals[kind, length] += 1
    return Root(kind, length, _ordinals[kind, length] - 1, processed)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset)


def view_of(dataset: Any) -> View:
    data = sys.modules["torch"].utils.data
    # Exact types: a subclass may index in its own way.
    if type(dataset) is data.Subset and not getattr(dataset.indices, "is_cuda", False):
        indices = dataset.indices
        positions = np.asarray(indices.tolist() if hasattr(indices, "tolist") else indices)
        if positions.ndim == 1 and (positions.dtype.kind in "iu" or not positions.size):
            return view_of(dataset.dataset).select(positions.astype(np.int64))
    if type(dataset) is data.ConcatDataset:
        return _concatenate([view_of(part) for part in dataset.datasets])
    for resolver in resolvers:
        if view := resolver(dataset):
            return view
    length = _length_of(dataset)
    root = _roots.get(dataset)
    if root is None or root.length != length:
        root = _roots.set(dataset, new_root(type(dataset).__name__, length))
    return View([root], length)


def _length_of(dataset: Any) -> int | None:
    if is_stream(dataset):  # counting a stream may mean reading it
        return None
    try:
        return len(dataset)
    except Exception:  # a map-style dataset need not have a length
        return None


def _concatenate(views: list[View]) -> View:
    roots = list(dict.fromkeys(root for view in views for root in view.roots))
    parts, indices = [], []
    for view in views:
        own_parts, own_indices = view.resolve(np.arange(view.length or 0))
        parts.append(np.array([roots.index(root) for root in view.roots], np.int16)[own_parts])
        indices.append(own_indices)
    return View(roots, sum(map(len, indices)), np.concatenate(indices), np.concatenate(parts))

"""Resolves a loader's positions to root datasets and the indices in them, by arithmetic alone.

A view is a tree that mirrors the job's subsets and concatenations. It keeps none of them alive, and its size does not
grow with theirs: a short list of indices is copied, and a long one is read from the job's dataset while that lives.
"""

import dataclasses
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ranktrace.encode.records import Resolved
from ranktrace.format.digest import digest_pieces
from ranktrace.format.events import Root
from ranktrace.runtime.side_table import SideTable
from ranktrace.tensors.containers import attributes_of

BLOCK = 2**17  # positions that are resolved at once
LARGEST_COPY = 2**17  # indices of one selection
LARGEST_READ_VIEW = 4_000_000  # a longer one is known by evenly spaced positions
_MOST_PRINTS, _PRINTED_ITEMS = 2**16, 16

Reader = Callable[[Any, np.ndarray], np.ndarray]


class View:
    roots: list[Root]
    length: int | None
    is_whole = False  # a position is an index of its only root
    wrapped: "View | None" = None  # of the dataset that its first root reads from
    sizes: list[int] | None = None  # of the sources that lie end to end in its one root
    weights: list[float] | None = None  # stated for those, or else for its roots
    is_borrowed = False  # it reads indices that the job holds, so it resolves only while the job holds them

    def resolve(self, positions: np.ndarray) -> Resolved:
        """The index is -1 for a position outside the view."""
        parts, indices = np.zeros(len(positions), np.int32), np.full(len(positions), -1)
        inside = (positions >= 0) & (positions < (self.length or 0))
        if inside.any():
            parts[inside], indices[inside] = self._resolve_inside(positions[inside])
        return parts, indices

    def _resolve_inside(self, positions: np.ndarray) -> Resolved:
        raise NotImplementedError

    def blocks(self, step: int = 1) -> Iterator[Resolved]:
        length = self.length or 0
        for start in range(0, length, BLOCK * step):
            yield self.resolve(np.arange(start, min(start + BLOCK * step, length), step))

    def number(self) -> int:
        """By content, so that ranks can be compared without each storing its copy."""
        length = self.length or 0
        step = 1 if length <= LARGEST_READ_VIEW else length // BLOCK
        arrays = (array for block in self.blocks(step) for array in block)
        return digest_pieces(itertools.chain([str(length).encode()], arrays)) >> 33


class Whole(View):
    is_whole = True

    def __init__(self, root: Root) -> None:
        self.roots, self.length = [root], root.length

    def resolve(self, positions: np.ndarray) -> Resolved:
        return np.zeros(len(positions), np.int32), positions


class Selection(View):
    """`read` gives the positions in `inner` that some of its own positions stand for."""

    def __init__(self, inner: View, length: int, read: Callable[[np.ndarray], np.ndarray], is_borrowed: bool) -> None:
        self.roots, self.length, self.is_borrowed = inner.roots, length, is_borrowed or inner.is_borrowed
        self._inner, self._read, self.wrapped = inner, read, inner.wrapped
        self.sizes, self.weights = inner.sizes, inner.weights

    def _resolve_inside(self, positions: np.ndarray) -> Resolved:
        chosen = self._read(positions)
        return self._inner.resolve(np.where(chosen < 0, chosen + (self._inner.length or 0), chosen))


class Concatenation(View):
    def __init__(self, views: list[View]) -> None:
        self._views = views
        self._starts = np.cumsum([0, *(view.length or 0 for view in views)])
        self.roots = list(dict.fromkeys(root for view in views for root in view.roots))
        self.length = int(self._starts[-1])
        self.is_borrowed = any(view.is_borrowed for view in views)
        places = {root: place for place, root in enumerate(self.roots)}
        self._parts = [np.array([places[root] for root in view.roots], np.int32) for view in views]
        self._first_parts = np.array([parts[0] for parts in self._parts], np.int32)
        self._is_nested = np.array([not view.is_whole for view in views])

    def _resolve_inside(self, positions: np.ndarray) -> Resolved:
        member = self._starts.searchsorted(positions, "right") - 1
        parts, indices = self._first_parts[member], positions - self._starts[member]
        nested = np.flatnonzero(self._is_nested[member])
        for number, among in grouped(member[nested]):
            own = nested[among]
            inner_parts, indices[own] = self._views[number].resolve(indices[own])
            parts[own] = self._parts[number][inner_parts]
        return parts, indices


def grouped(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct number, with the places that hold it."""
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        yield int(numbers[places[0]]), places


def select_range(inner: View, chosen: range) -> View:
    start, step = chosen.start, chosen.step
    return Selection(inner, len(chosen), lambda positions: start + step * positions, is_borrowed=False)


def select(inner: View, holder: Any, length: int, read: Reader, may_copy: int = LARGEST_COPY) -> View:
    """The part of `inner` that a dataset of the job's selects. `read(holder, positions)` looks its indices up."""
    if length <= may_copy:
        return Selection(inner, length, read(holder, np.arange(length)).take, is_borrowed=False)
    reference = weakref.ref(holder)

    def borrowed(positions: np.ndarray) -> np.ndarray:
        return read(reference(), positions)

    return Selection(inner, length, borrowed, is_borrowed=True)


_roots: SideTable[Root] = SideTable()
_roots_by_print: dict[int, Root] = {}
_ordinals: Counter[tuple[str, int | None]] = Counter()

# Adapters add functions that know a library's datasets.
resolvers: list[Callable[[Any, int], View | None]] = []
watched_kinds: list[type] = []  # datasets that report each row that is read from them


def new_root(kind: str, length: int | None, processed: bool = False) -> Root:
    _ordinals[kind, length] += 1
    return Root(kind, length, _ordinals[kind, length] - 1, processed)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset)


def _read_subset(subset: Any, positions: np.ndarray) -> np.ndarray:
    indices = subset.indices
    if isinstance(indices, np.ndarray):
        return indices[positions].astype(np.int64)
    if hasattr(indices, "tolist") and hasattr(indices, "is_cpu"):  # a tensor
        return np.array(indices[sys.modules["torch"].from_numpy(positions)].tolist(), np.int64)
    return np.fromiter(map(indices.__getitem__, positions.tolist()), np.int64, len(positions))


def _has_integer_indices(subset: Any) -> bool:
    indices = subset.indices
    if not getattr(indices, "is_cpu", True):
        return False
    if not len(indices):
        return True
    first = indices[0]
    return type(first.tolist() if hasattr(first, "tolist") else first) is int


def rows_inside(dataset: Any, kinds: tuple[type, ...]) -> Any:
    """The one collection of these kinds that a dataset holds and is as long as, if there is one."""
    attributes = attributes_of(dataset)
    # A fetcher does not take the samples of such a dataset one by one.
    if "__getitems__" in attributes or any(hasattr(type(dataset), name) for name in ("__getitems__", "__getattr__")):
        return None
    found = {id(value): value for value in attributes.values() if type(value) in kinds}
    length = _length_of(dataset) if found else None
    alike = [value for value in found.values() if len(value) == length]
    return alike[0] if len(alike) == 1 else None


def view_of(dataset: Any, may_copy: int = LARGEST_COPY, unwraps: bool = True) -> View:
    data = sys.modules["torch"].utils.data
    # Exact types: a subclass may index in its own way.
    if type(dataset) is data.Subset and type(dataset.indices) is range:
        return select_range(view_of(dataset.dataset, may_copy, unwraps), dataset.indices)
    if type(dataset) is data.Subset and _has_integer_indices(dataset):
        inner = view_of(dataset.dataset, may_copy, unwraps)
        return select(inner, dataset, len(dataset.indices), _read_subset, may_copy)
    if type(dataset) is data.ConcatDataset:
        return Concatenation([view_of(part, may_copy // len(dataset.datasets), False) for part in dataset.datasets])
    for resolver in resolvers:
        if view := resolver(dataset, may_copy):
            return view
    view = Whole(_root_of(dataset))
    if unwraps and (rows := rows_inside(dataset, tuple(watched_kinds))) is not None:
        view.wrapped = view_of(rows, may_copy)
        view.roots = [dataclasses.replace(view.roots[0], wraps=True), *view.wrapped.roots]
    return view


def _root_of(dataset: Any) -> Root:
    length = _length_of(dataset)
    if type(dataset).__weakrefoffset__:
        root = _roots.get(dataset)
        if root is None or root.length != length:
            root = _roots.set(dataset, new_root(type(dataset).__name__, length))
        return root
    key = _print_of(dataset, length)
    if key not in _roots_by_print:
        if len(_roots_by_print) >= _MOST_PRINTS:
            del _roots_by_print[next(iter(_roots_by_print))]
        _roots_by_print[key] = new_root(type(dataset).__name__, length)
    return _roots_by_print[key]


def _print_of(dataset: Any, length: int | None) -> int:
    """Nothing tells when a plain list has gone and another has its address. So it is known by what it holds, too."""
    if type(dataset) is range:
        return hash((range, dataset))
    items: Any = ()
    if type(dataset) in (list, tuple):
        items = dataset[:: len(dataset) // _PRINTED_ITEMS + 1]
    elif type(dataset) is dict:
        items = itertools.islice(dataset.values(), _PRINTED_ITEMS)
    return hash((type(dataset), id(dataset), length, *map(id, items)))


def _length_of(dataset: Any) -> int | None:
    if is_stream(dataset):  # counting a stream may mean reading it
        return None
    try:
        return len(dataset)
    except Exception:  # a map-style dataset need not have a length
        return None

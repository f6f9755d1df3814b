"""Hugging Face datasets: traces indices back to the user's own rows, and notes the rows that a filter removes.

A dataset is a table and an optional list of indices into it. Shuffles and selections change only the list, so it is
enough to know where each table's rows came from.
"""

import weakref
from types import ModuleType
from typing import Any

import numpy as np

from ranktrace.capture import datasets as views
from ranktrace.capture.datasets import BLOCK, LARGEST_COPY, View, Whole, grouped, new_root, select, select_range
from ranktrace.format.events import Filter
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.sites import caller, is_library, module_of, user_site
from ranktrace.runtime.stacks import Stack

HOOKS = {"datasets.arrow_dataset": "install"}
STACK = Stack(versions=("datasets",), serialisers=("datasets.",), sampler_links=("_ex_iterable", "ex_iterable"))

MOST_NAMED = 1000
KEPT_INDICES = 2**23  # copied in all, for the tables that outlive the datasets that they were made from
_COLUMN_METHODS = (
    *("remove_columns", "select_columns", "rename_column", "rename_columns", "flatten"),
    *("cast_column", "with_format", "with_transform"),
)

_origins: SideTable[View] = SideTable()  # by table
_copied: weakref.WeakKeyDictionary[View, int] = weakref.WeakKeyDictionary()  # how many indices each holds


def install(module: ModuleType) -> None:
    views.resolvers.append(
        lambda dataset, may_copy: _view_of(dataset, may_copy) if type(dataset) is module.Dataset else None
    )
    for name in _COLUMN_METHODS:
        watch(module.Dataset, name, _columns_changed)
    for name in ("map", "add_column"):
        watch(module.Dataset, name, _rows_rewritten)
    watch(module.Dataset, "_new_dataset_with_indices", _selecting)
    watch(module.Dataset, "_select_contiguous", _sliced)
    watch(module.Dataset, "filter", _filtered)
    # Each dataset, and each copy of one, gets a table object of its own.
    watch(module.Dataset, "__init__", _dataset_made)
    watch(module.Table, "__deepcopy__", _table_copied)


def _origin_of(table: Any) -> View:
    return _origins.get(table) or _origins.set(table, Whole(new_root("Dataset", table.num_rows)))


def _read_indices(dataset: Any, positions: np.ndarray) -> np.ndarray:
    # Batch by batch, because pyarrow's `take` first joins all of a column.
    table, indices = dataset._indices, np.zeros(len(positions), np.int64)
    for number, own in grouped(np.searchsorted(table._offsets, positions, "right") - 1):
        indices[own] = table._batches[number].column(0).to_numpy()[positions[own] - table._offsets[number]]
    return indices


def _view_of(dataset: Any, may_copy: int = LARGEST_COPY) -> View:
    origin = _origin_of(dataset._data)
    if dataset._indices is None:
        return origin
    return select(origin, dataset, dataset._indices.num_rows, _read_indices, may_copy)


def _lasting_view_of(dataset: Any) -> View | None:
    """A view that outlives the dataset; None if there is no room left for its indices."""
    view = _view_of(dataset, KEPT_INDICES - sum(_copied.values()))
    if view.is_borrowed:
        return None
    if dataset._indices is not None:
        _copied[view] = view.length or 0
    return view


def _processed(length: int) -> View:
    return Whole(new_root("Dataset", length, processed=True))


def _dataset_made(recording: Recording, dataset: Any, /, arrow_table: Any, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None and (origin := _origins.get(arrow_table)):
        _origins.set(dataset._data, origin)


def _table_copied(recording: Recording, table: Any, memo: Any) -> Watch:
    copy, error = yield
    if error is None and (origin := _origins.get(table)):
        _origins.set(copy, origin)


def _columns_changed(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> Watch:
    result, error = yield
    if error is None and _origins.get(result._data) is None and result._data.num_rows == dataset._data.num_rows:
        _origins.set(result._data, _origin_of(dataset._data))


def _rows_rewritten(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> Watch:
    packs = "pack" in getattr(getattr(caller(), "f_code", None), "co_name", "")
    result, error = yield
    if error is None and result._data is not dataset._data and result._indices is None:
        # Packing may happen to give as many packs as there were rows.
        kept = len(result) == len(dataset) and not (packs and kwargs.get("batched"))
        source = _lasting_view_of(dataset) if kept else None
        _origins.set(result._data, source or _processed(len(result)))


def _selecting(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    _origin_of(dataset._data)  # now, so that the selection shares it


def _sliced(recording: Recording, dataset: Any, start: int, length: int, *args: Any, **kwargs: Any) -> Watch:
    _selecting(recording, dataset)
    result, error = yield
    if error is None and result._data is not dataset._data and result._indices is None:
        source, rows = _lasting_view_of(dataset), range(start, start + len(result))
        _origins.set(result._data, select_range(source, rows) if source else _processed(len(result)))


def _removed(before: View, after: View) -> list[int]:
    """The lowest root indices that a filter removed. It keeps the order of the rest."""
    removed, passed = np.zeros(0, np.int64), 0
    for _, had in before.blocks():
        kept = after.resolve(np.arange(passed, min(passed + BLOCK, after.length or 0)))[1]
        gone = had[~np.isin(had, kept)]
        passed += len(had) - len(gone)
        removed = np.union1d(removed, gone)[:MOST_NAMED]
    return removed.tolist()


def _filtered(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> Watch:
    frame = caller(("datasets.",))
    library = module_of(frame).partition(".")[0] if frame and is_library(frame.f_code.co_filename) else None
    site = user_site()
    del frame
    _selecting(recording, dataset)
    result, error = yield
    if error is None and len(result) < len(dataset):
        before, after = _view_of(dataset), _view_of(result)
        root, removed = before.roots[0], _removed(before, after)
        recording.event(Filter(root, len(dataset), len(result), removed, library, site, kwargs.get("desc")))

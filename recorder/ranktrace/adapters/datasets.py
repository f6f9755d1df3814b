"""Hugging Face datasets: traces indices back to the user's own rows, and notes the rows that a filter removes.

A dataset is a table and an optional list of indices into it. Shuffles and selections change only the list, so it is
enough to know where each table's rows came from.
"""

from types import ModuleType
from typing import Any

import numpy as np

from ranktrace import views
from ranktrace.patching import Watch, watch
from ranktrace.recording import Recording
from ranktrace.side_table import SideTable
from ranktrace.sites import caller, is_library, module_of, user_site
from ranktrace.views import View, new_root

MOST_NAMED = 1000
_COLUMN_METHODS = (
    *("remove_columns", "select_columns", "rename_column", "rename_columns", "flatten"),
    *("cast_column", "with_format", "with_transform"),
)

_origins: SideTable[View] = SideTable()  # by table


def install(module: ModuleType) -> None:
    views.resolvers.append(lambda dataset: _view_of(dataset) if type(dataset) is module.Dataset else None)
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
    return _origins.get(table) or _origins.set(table, View([new_root("Dataset", table.num_rows)], table.num_rows))


def _view_of(dataset: Any) -> View:
    origin = _origin_of(dataset._data)
    if dataset._indices is None:
        return origin
    return origin.select(dataset._indices.column(0).to_numpy().astype(np.int64))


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
        _origins.set(
            result._data, _view_of(dataset) if kept else View([new_root("Dataset", len(result), True)], len(result))
        )


def _selecting(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    _origin_of(dataset._data)  # now, so that the selection shares it


def _sliced(recording: Recording, dataset: Any, start: int, length: int, *args: Any, **kwargs: Any) -> Watch:
    _selecting(recording, dataset)
    result, error = yield
    if error is None and result._data is not dataset._data and result._indices is None:
        _origins.set(result._data, _view_of(dataset).select(np.arange(start, start + len(result))))


def _filtered(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> Watch:
    frame = caller(("datasets.",))
    library = module_of(frame).partition(".")[0] if frame and is_library(frame.f_code.co_filename) else None
    site = user_site()
    del frame
    _selecting(recording, dataset)
    result, error = yield
    if error is None and len(result) < len(dataset):
        before, after = _view_of(dataset), _view_of(result)
        had, kept = (view.resolve(np.arange(view.length or 0))[1] for view in (before, after))
        recording.event(
            "filter",
            root=before.roots[0].describe(),
            before=len(dataset),
            after=len(result),
            removed=np.setdiff1d(had, kept)[:MOST_NAMED].tolist(),
            library=library,
            site=site,
            description=kwargs.get("desc"),
        )

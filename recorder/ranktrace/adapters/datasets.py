"""Hugging Face datasets: traces indices back to the user's own rows, and notes the rows that a filter removes.

A dataset is a table and an optional list of indices into it. Shuffles and selections change only the list, so it is
enough to know where each table's rows came from.
"""

import itertools
import re
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ranktrace.capture import datasets as views
from ranktrace.capture import sources
from ranktrace.capture.datasets import (
    BLOCK,
    LARGEST_COPY,
    Selection,
    View,
    Whole,
    grouped,
    new_root,
    select,
    select_range,
)
from ranktrace.capture.lookups import note_read
from ranktrace.format.events import Filter, Shrunk
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.sites import caller, is_library, module_of, user_site
from ranktrace.runtime.stacks import Stack

HOOKS = {"datasets.arrow_dataset": "install", "datasets.builder": "install_builder"}
STACK = Stack(versions=("datasets",), serialisers=("datasets.",), sampler_links=("_ex_iterable", "ex_iterable"))

MOST_NAMED = 1000
KEPT_INDICES = 2**23  # copied in all, for the tables that outlive the datasets that they were made from
_ROWS_AT_ONCE = 256
_LONGEST_GAP = 1000  # rows on end that a map is taken to have left out
_ROW_FOR_ROW = ("json", "csv", "parquet", "arrow")  # builders that keep the order of a file's rows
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
    watch(module.Dataset, "_getitem", _row_read)
    importer = sys.modules.get("datasets.combine")  # if the recording began after the library was loaded
    watch(module, "_concatenate_map_style_datasets", _concatenated, importer)
    watch(module, "_interleave_map_style_datasets", _interleaved, importer)
    views.watched_kinds.append(module.Dataset)


def install_builder(module: ModuleType) -> None:
    watch(module.DatasetBuilder, "_as_dataset", _files_loaded)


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


def _concatenated(recording: Recording, dsets: Any, *args: Any, **kwargs: Any) -> Watch:
    result, error = yield
    sizes = [each._data.num_rows for each in dsets if each.num_rows]
    if error is None and len(sizes) > 1 and sum(sizes) == result._data.num_rows:
        _origin_of(result._data).sizes = sizes


def _interleaved(recording: Recording, datasets: Any, probabilities: Any = None, *args: Any, **kwargs: Any) -> Watch:
    result, error = yield
    if (
        error is None
        and probabilities is not None
        and len((origin := _origin_of(result._data)).sizes or ()) == len(datasets)
    ):
        origin.weights = list(map(float, probabilities))


def _files_loaded(recording: Recording, builder: Any, split: Any = "train", *args: Any, **kwargs: Any) -> Watch:
    """Also from the cache, when no file is opened. A part of a split has another name than the split."""
    result, error = yield
    files = (getattr(builder.config, "data_files", None) or {}).get(str(split)) if error is None else None
    if files and len(files) <= sources.MOST_FILES and builder.name in _ROW_FOR_ROW:
        recording.notes(sources.Opened).link(list(map(str, files)), _origin_of(result._data).roots[0])


def _row_read(recording: Recording, dataset: Any, key: Any, /, **kwargs: Any) -> None:
    note_read(dataset, key)


def _calling_library() -> str | None:
    frame = caller(("datasets.",))
    return module_of(frame).partition(".")[0] if frame and is_library(frame.f_code.co_filename) else None


def _rows_of(dataset: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    """From its table, since its own `__getitem__` may run a transform of the job's."""
    for start in range(0, len(dataset), _ROWS_AT_ONCE):
        positions = np.arange(start, min(start + _ROWS_AT_ONCE, len(dataset)))
        if dataset._indices is None:
            rows = dataset._data.fast_slice(start, len(positions))
        else:
            rows = dataset._data.fast_gather(_read_indices(dataset, positions))
        yield from rows.select(columns).to_pylist()


def _kept_rows(dataset: Any, result: Any) -> np.ndarray | None:
    """Where the rows of the result lie in the dataset, if a map only left some out."""
    columns, kept = result.column_names, []
    if not set(columns) <= set(dataset.column_names):
        return None
    rows = enumerate(_rows_of(dataset, columns))
    for row in _rows_of(result, columns):
        kept.append(next((at for at, own in itertools.islice(rows, _LONGEST_GAP) if own == row), -1))
        if kept[-1] < 0:
            return None
    return np.array(kept, np.int64)


def _shrunk(recording: Recording, dataset: Any, result: Any, library: str | None, site: str) -> View:
    """The view of what a batched map made of more rows."""
    before = _lasting_view_of(dataset)
    is_small = before is not None and len(dataset) <= sources.MOST_ROWS and dataset._data.nbytes <= sources.MOST_BYTES
    if before is not None and is_small and (kept := _kept_rows(dataset, result)) is not None:
        after: View = Selection(before, len(kept), kept.take, is_borrowed=False)
        recording.event(Filter(before.roots[0], len(dataset), len(result), _removed(before, after), library, site))
        return after
    after, source = _processed(len(result)), None
    texts = [column.name for column in dataset._data.schema if re.search("string|json", str(column.type))]
    if before is not None and is_small and texts and recording.is_first_rank:
        indices = before.resolve(np.arange(len(dataset)))[1].tolist()
        rows = zip(indices, itertools.repeat(0), _rows_of(dataset, texts))
        source = sources.record_rows(recording, rows, None, before.roots[0], len(dataset)).id
    root = _origin_of(dataset._data).roots[0]
    recording.event_when_open(Shrunk(root, after.roots[0], len(dataset), library, site, source))
    return after


def _rows_rewritten(recording: Recording, dataset: Any, /, *args: Any, **kwargs: Any) -> Watch:
    function = getattr(getattr(caller(), "f_code", None), "co_name", "")
    if function == "filter" and module_of(caller()).startswith("datasets."):  # this map gives only indices
        return
    library, site = _calling_library(), user_site(skip="datasets.")
    result, error = yield
    if error is not None or result._data is dataset._data or result._indices is not None:
        return
    if 0 < len(result) < len(dataset):
        _origins.set(result._data, _shrunk(recording, dataset, result, library, site))
        return
    # Packing may happen to give as many packs as there were rows.
    kept = len(result) == len(dataset) and not ("pack" in function and kwargs.get("batched"))
    _origins.set(result._data, (_lasting_view_of(dataset) if kept else None) or _processed(len(result)))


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
    library, site = _calling_library(), user_site(skip="datasets.")
    _selecting(recording, dataset)
    result, error = yield
    if error is None and len(result) < len(dataset):
        before, after = _view_of(dataset), _view_of(result)
        root, removed = before.roots[0], _removed(before, after)
        recording.event(Filter(root, len(dataset), len(result), removed, library, site, kwargs.get("desc")))

"""pandas: tables that are saved in a binary format. Text files are read back, whatever wrote them."""

from types import ModuleType
from typing import Any

from ranktrace.runtime.patching import watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack

HOOKS = {"pandas": "install"}
STACK = Stack(serialisers=("pandas.",))


def install(module: ModuleType) -> None:
    for name in ("to_pickle", "to_parquet", "to_feather"):
        watch(module.DataFrame, name, _saved)


def _saved(recording: Recording, frame: Any, /, path: Any = None, *args: Any, **kwargs: Any) -> None:
    if not recording.has_evaluated:
        return
    # These import torch, and pandas may be loaded before it.
    from ranktrace.hooks.saving import record_saved
    from ranktrace.tensors.columns import MOST_COLUMNS

    columns = {str(name): column for name, column in frame.iloc[:, : MOST_COLUMNS - 1].items()}
    if type(frame.index).__name__ != "RangeIndex":
        columns["index"] = frame.index
    record_saved(recording, path, {name: _plain(column) for name, column in columns.items()})


def _plain(column: Any) -> Any:
    values = column.to_numpy()
    return values if values.dtype.kind in "biuf" else values.tolist()

"""torchmetrics merges every row that each rank gave it, padding included."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ranktrace.format.events import Metric
from ranktrace.runtime import patching, state
from ranktrace.runtime.patching import replace, stand_in, watch, watched_call
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable

HOOKS = {"torchmetrics.metric": "install"}

# For each metric: the pass that it was last updated in, and the rows that it was given from each batch.
_updates: SideTable[tuple[int, dict[int, int]]] = SideTable()


def install(module: ModuleType) -> None:
    replace(module.Metric, "_wrap_update", _wrap_factory)
    watch(module.Metric, "_sync_dist", _merged)


def _wrap_factory(original: Callable[..., Any]) -> Callable[..., Any]:
    # Each metric builds its own `update`, so there is no one method to watch.
    def wrap_update(metric: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        update = original(metric, *args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if patching.is_compiling() or state.recording is None:
                return update(*args, **kwargs)
            return watched_call(functools.partial(_updated, metric), update, args, kwargs)

        return stand_in(watched, update)

    return wrap_update


def _updated(metric: Any, recording: Recording, /, *args: Any, **kwargs: Any) -> None:
    first = next(iter((*args, *kwargs.values())), None)
    is_evaluating = recording.latest is not None and not recording.latest.owner.trains
    if is_evaluating and isinstance(first, torch.Tensor) and first.ndim:
        pass_id, batch = recording.place
        updates = _updates.get(metric)
        if updates is None or updates[0] != pass_id:
            updates = _updates.set(metric, (pass_id, {}))
        updates[1][batch] = int(first.shape[0])


def _merged(recording: Recording, metric: Any, /, *args: Any, **kwargs: Any) -> None:
    if updates := _updates.get(metric):
        recording.event(Metric(type(metric).__name__, pass_id=updates[0], rows=sum(updates[1].values())))

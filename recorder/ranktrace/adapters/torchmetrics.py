"""torchmetrics merges every row that each rank gave it, padding included, and keeps them until it is reset."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from ranktrace.format.events import Metric, MetricComputed
from ranktrace.runtime import patching, state
from ranktrace.runtime.patching import replace, stand_in, watch, watched_call
from ranktrace.runtime.recording import PassUse, Recording
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.sites import caller, module_of, user_site

HOOKS = {"torchmetrics.metric": "install"}

# For each metric: the pass that it was last updated in, and the rows that it was given from each batch.
_updates: SideTable[tuple[int, dict[int, int]]] = SideTable()

MOST_PASSES = 8  # that are remembered of one metric


@dataclass
class _Stint:
    """The updates of one metric during one pass."""

    use: PassUse
    pass_id: int
    first_batch: int
    updates: int = 0
    counts_samples: bool = False  # it is no summary, which is one number after the last batch
    is_told: bool = False


class _Stints(SideTable["deque[_Stint]"]):
    """By metric."""


def install(module: ModuleType) -> None:
    replace(module.Metric, "_wrap_update", functools.partial(_wrap_factory, _updated))
    replace(module.Metric, "_wrap_compute", functools.partial(_wrap_factory, _computed))
    watch(module.Metric, "_sync_dist", _merged)


def _wrap_factory(watcher: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    # Each metric builds its own `update` and `compute`, so there is no one method to watch.
    def wrap(metric: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        method = original(metric, *args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if patching.is_compiling() or state.recording is None:
                return method(*args, **kwargs)
            return watched_call(functools.partial(watcher, metric), method, args, kwargs)

        return stand_in(watched, method)

    return wrap


def _count_update(recording: Recording, metric: Any, has_rows: bool) -> None:
    batch, table = recording.consumed, recording.notes(_Stints)
    if batch is None or batch.pass_id != recording.place[0]:  # the model was not seen, or another loader reads ahead
        table.forget(metric)
        return
    # `forward` may update once more, on a state that it then throws away.
    if metric._enable_grad and (frame := caller()) and frame.f_code.co_name == "_forward_full_state_update":
        return
    stints = table.get(metric) or table.set(metric, deque(maxlen=MOST_PASSES))
    if not stints or stints[-1].pass_id != batch.pass_id:
        stints.append(_Stint(batch.owner, batch.pass_id, batch.batch))
    stints[-1].updates += 1
    stints[-1].counts_samples |= has_rows or batch.batch != stints[-1].first_batch


def _updated(metric: Any, recording: Recording, /, *args: Any, **kwargs: Any) -> None:
    first = next(iter((*args, *kwargs.values())), None)
    _count_update(recording, metric, has_rows=isinstance(first, torch.Tensor) and first.numel() > 1)
    is_evaluating = recording.latest is not None and not recording.latest.owner.trains
    if is_evaluating and isinstance(first, torch.Tensor) and first.ndim:
        pass_id, batch = recording.place
        updates = _updates.get(metric)
        if updates is None or updates[0] != pass_id:
            updates = _updates.set(metric, (pass_id, {}))
        updates[1][batch] = int(first.shape[0])


def _tells_its_updates(metric: Any) -> bool:
    """Whether its `_update_count` is what it holds. A wrapper sets that number, and another `reset` may keep it."""
    has_own_reset = type(metric).reset.__module__ != "torchmetrics.metric"
    return not has_own_reset and not module_of(caller(("torchmetrics.metric",))).startswith("torchmetrics.wrappers")


def _computed(metric: Any, recording: Recording, /, *args: Any, **kwargs: Any) -> None:
    stints = recording.notes(_Stints).get(metric)
    if not stints or (last := stints[-1]).use.trains or last.is_told or not last.counts_samples:
        return
    # `forward` computes one batch's figure, on a state that it has put aside.
    if module_of(caller()) == "torchmetrics.metric" or not _tells_its_updates(metric):
        return
    unexplained = metric._update_count - last.updates
    earlier: list[int] = []
    for stint in list(stints)[-2::-1]:
        if unexplained <= 0:
            break
        unexplained -= stint.updates
        if stint.counts_samples:
            earlier.insert(0, stint.pass_id)
    # In a collection, one metric may be updated for several.
    if unexplained <= 0 or len(stints) == MOST_PASSES:
        last.is_told = True
        recording.event(MetricComputed(type(metric).__name__, user_site(), last.pass_id, earlier))


def _merged(recording: Recording, metric: Any, /, *args: Any, **kwargs: Any) -> None:
    if updates := _updates.get(metric):
        recording.event(Metric(type(metric).__name__, pass_id=updates[0], rows=sum(updates[1].values())))

"""Accelerate's loaders read a batch ahead, skip batches, or fetch on one rank for all. What they yield is judged."""

import dataclasses
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ranktrace.capture.batches import Captured
from ranktrace.capture.passes import Pass
from ranktrace.capture.predictions import record_column
from ranktrace.format.events import StateLoaded
from ranktrace.hooks.loader import LoaderWrapper, new_pass
from ranktrace.hooks.saving import note_state
from ranktrace.preflight.reading import replace_loaders
from ranktrace.runtime import guard, state
from ranktrace.runtime.patching import Watch, replace, uncompiled, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack
from ranktrace.tensors.columns import columns_of

HOOKS = {"accelerate.accelerator": "install_accelerator", "accelerate.data_loader": "install_loaders"}
STACK = Stack(packages=("accelerate",), stream_padders=("IterableDatasetShard",))

_NO_MORE = object()


def install_loaders(module: ModuleType) -> None:
    for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        replace(getattr(module, name), "__iter__", _wrap_iter)
    watch(module, "prepare_data_loader", _loader_prepared)


def install_accelerator(module: ModuleType) -> None:
    watch(module.Accelerator, "gather", _gathered)
    watch(module.Accelerator, "load_state", _state_loaded)


class _Wrapper(LoaderWrapper):
    """One iteration of an Accelerate loader."""

    def __init__(self, recording: Recording, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches
        self._dispatches = hasattr(loader, "_fetch_batches")
        self._held: deque[Captured] = deque()
        self._to_skip = loader.skip_batches
        self.current: Pass | None = None
        if self._dispatches:
            self.current = new_pass(recording, vars(loader).get("base_dataloader", loader))
            # The inner loader's length counts the batches of all ranks.
            self.current.loader = dataclasses.replace(self.current.loader, length=None)
            self.current.about.source, self.current.about.skipped = "dispatch", loader.skip_batches

    def __iter__(self) -> "_Wrapper":
        return self

    @uncompiled
    def __next__(self) -> Any:
        state.thread.wrapper, asked = self, time.time()
        try:
            batch = next(self._batches, _NO_MORE)
        finally:
            state.thread.wrapper = None
        if batch is _NO_MORE:
            guard.attempt(self.end)
            raise StopIteration
        guard.attempt(self.deliver, batch, asked)
        return batch

    def adopt(self, inner: Pass) -> Pass:
        if self._dispatches and self.current is not None:
            self.current.about.chain = inner.about.chain
            self.current.begin()
            inner.about.feeds = [self.current.id]
        elif self.current is None:
            self.current = inner
            inner.about.skipped += self._loader.skip_batches
        return inner

    def hold(self, captured: Captured) -> bool:
        """Keep a batch's snapshot until the batch is yielded. Taken on the host, it costs the device nothing."""
        if self._dispatches:
            return False
        if self._to_skip:
            self._to_skip -= 1
        else:
            self._held.append(captured)
        return True

    def deliver(self, batch: Any, asked: float) -> None:
        if self.current is not None:
            self.current.iterator = weakref.ref(self)
            self.current.deliver(self._held.popleft() if self._held else Captured(batch), batch, asked)
            # Trainer never runs the generator to its end.
            if self._loader.end_of_dataloader:
                self.current.end()

    def end(self) -> None:
        if self.current is not None:
            self.current.end()


def _wrap_iter(original: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    def iterate(loader: Any) -> Iterator[Any]:
        thread, batches = state.thread, original(loader)
        watched = state.recording is not None and not thread.in_fetch and thread.wrapper is None
        wrapper = guard.attempt(_Wrapper, state.recording, loader, batches) if watched else None
        if wrapper is None:
            yield from batches
            return
        for batch in wrapper:
            yield batch
            del batch

    return iterate


def _loader_prepared(recording: Recording, dataloader: Any, *args: Any, **kwargs: Any) -> Watch:
    if recording.settings.preflight_steps and (prepared := (yield).result) is not None:
        replace_loaders(recording, [dataloader, vars(prepared).get("base_dataloader")], prepared)


def _gathered(recording: Recording, accelerator: Any, tensor: Any) -> None:
    """Inside Trainer's evaluation loop, row r of whatever is gathered belongs to row r of the current batch."""
    gathers = state.thread.scoring
    if gathers is not None:
        order = gathers[recording.place] = gathers.get(recording.place, 0) + 1
        for column in itertools.islice(columns_of(tensor), 2):
            record_column(recording, "scored", recording.place, -1, column._replace(path=f"{order}.{column.path}"))


def _state_loaded(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None:
        note_state(recording, StateLoaded, None)

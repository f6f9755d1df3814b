"""Watches torch's loader iterators: which indices were drawn, and which batch they became."""

import itertools
import threading
import time
import weakref
from types import ModuleType
from typing import Any, Protocol

from ranktrace.capture import tokenizer_facts
from ranktrace.capture.batches import Captured
from ranktrace.capture.datasets import is_stream, view_of
from ranktrace.capture.mixtures import stated_weights
from ranktrace.capture.passes import LoaderFacts, Pass
from ranktrace.capture.sampler_chain import describe_chain
from ranktrace.encode.code_keys import files_of
from ranktrace.format.events import LoaderMade
from ranktrace.hooks.fetch import take_from_worker
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.sites import user_site

MOST_ANNOUNCED = 1024  # loaders; a job may make one for every step

_loaders: SideTable[LoaderFacts] = SideTable()
_sites: SideTable[str] = SideTable()  # by sampler or stream, so that a loader that a library rebuilds keeps its line
_loader_numbers = itertools.count()


class LoaderWrapper(Protocol):
    """A library's loader around a torch loader. While it is `state.thread.wrapper`, the inner one reports to it."""

    current: Pass | None  # the pass whose batches the job gets

    def adopt(self, inner: Pass) -> Pass:
        """The pass to which the inner loader's batches belong."""

    def hold(self, captured: Captured) -> bool:
        """Whether the wrapper will deliver this batch itself, or skip it."""


class _Datasets:
    """The first loader that was made over each dataset."""

    def __init__(self) -> None:
        self._by_object: SideTable[int] = SideTable()
        self._by_length: dict[int, int] = {}  # a list cannot be watched, so those of one length count as one

    def first_loader(self, dataset: Any, loader: int) -> int:
        if type(dataset) in (list, tuple, dict, range):
            return self._by_length.setdefault(len(dataset), loader)
        known = self._by_object.get(dataset)
        return self._by_object.set(dataset, loader) if known is None else known


class _Iteration:
    def __init__(self, current: Pass) -> None:
        self.current = current
        self.has_begun = False
        self.drawn: dict[int, Any] = {}  # by task number, or by thread without workers


_iterations: SideTable[_Iteration] = SideTable()


def install(torch: ModuleType) -> None:
    module = torch.utils.data.dataloader
    watch(module.DataLoader, "__init__", _loader_made)
    watch(module.DataLoader, "__len__", _loader_measured)
    watch(module._BaseDataLoaderIter, "__init__", _iteration_begins)
    watch(module._BaseDataLoaderIter, "_reset", _iteration_begins)
    watch(module._BaseDataLoaderIter, "_next_index", _indices_drawn)
    watch(module._BaseDataLoaderIter, "__next__", _batch_delivered)


def facts_of(loader: Any, site: str | None = None) -> LoaderFacts:
    if known := _loaders.get(loader):
        return known
    files = files_of(loader.dataset, loader.collate_fn)
    return _loaders.set(loader, LoaderFacts(site or user_site(), next(_loader_numbers), files=files))


def new_pass(recording: Recording, loader: Any) -> Pass:
    recording.has_loader = True
    current = Pass(recording, facts_of(loader), view_of(loader.dataset), "loader", is_stream(loader.dataset))
    about = current.about
    about.sizes, current.weights = current.view.sizes or [], stated_weights(loader, current.view)
    about.chain, about.drop_last, about.workers = describe_chain(loader), bool(loader.drop_last), loader.num_workers
    about.persistent = bool(getattr(loader, "persistent_workers", False))
    sizes = (layer.settings.get("batch_size") for layer in about.chain)
    about.batch_size = loader.batch_size or next(filter(None, sizes), None)
    return current


def _loader_made(recording: Recording, loader: Any, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None and not state.thread.in_fetch:
        holders = [loader.batch_sampler, getattr(loader.batch_sampler, "batch_sampler", None)]
        site = next(filter(None, map(_sites.get, holders)), None) or user_site()
        if type(loader.batch_sampler).__module__.startswith("torch."):
            _sites.set(loader.batch_sampler, site)
        number = facts_of(loader, site).number
        if not is_stream(loader.dataset) and recording.number("loader") < MOST_ANNOUNCED:
            dataset = recording.notes(_Datasets).first_loader(loader.dataset, number)
            recording.event_when_open(LoaderMade(number, site, dataset))
        tokenizer_facts.record(recording)  # here, it does not delay the first step


def _loader_measured(recording: Recording, loader: Any) -> Watch:
    length, error = yield
    if error is None and not is_stream(loader.dataset):
        facts = facts_of(loader)
        if length == 0 and facts.length != 0:  # a library may never iterate a loader that it knows is empty
            new_pass(recording, loader).end()
        facts.length = length


def _iteration_begins(recording: Recording, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    # A loader inside a dataset is part of that dataset.
    if not first_iter and not state.thread.in_fetch and not recording.is_worker:
        current = new_pass(recording, loader)
        current.iterator = weakref.ref(iterator)
        _iterations.set(iterator, _Iteration(current))


def _indices_drawn(recording: Recording, iterator: Any) -> Watch:
    indices, error = yield
    if error is None and (iteration := _iterations.get(iterator)):
        key = iterator._send_idx if iterator._num_workers else threading.get_ident()
        iteration.drawn[key] = list(indices) if type(indices) is list else indices


def _settle(iterator: Any, iteration: _Iteration) -> tuple[Any, Any]:
    """The indices and the fetch of the batch that `__next__` has just returned or raised."""
    if not iterator._num_workers:
        fetched, state.thread.fetched = state.thread.fetched, None
        return iteration.drawn.pop(threading.get_ident(), None), fetched
    # Workers run ahead and out of order. The delivered task is the one that the iterator no longer tracks.
    found: tuple[Any, Any] = (None, None)
    for task in [task for task in iteration.drawn if task not in iterator._task_info and task != iterator._send_idx]:
        indices, fetched = iteration.drawn.pop(task), take_from_worker(iterator._workers, task)
        if found[1] is None:
            found = (indices, fetched)
    return found


def _batch_delivered(recording: Recording, iterator: Any) -> Watch:
    iteration = _iterations.get(iterator)
    if iteration is None or iteration.current.recording is not recording:
        return
    current, wrapper = iteration.current, state.thread.wrapper
    if current.id < 0 and not state.thread.muted and not iteration.has_begun:
        iteration.has_begun, current.about.skipped = True, iterator._num_yielded
    asked = time.time()
    batch, error = yield
    indices, fetched = _settle(iterator, iteration)
    if state.thread.muted:
        return
    if wrapper is not None:
        current = wrapper.adopt(current)
    if error is None:
        needs_rows = not current.trains or bool(current.about.feeds)
        captured = Captured(batch, None if current.about.stream else indices, fetched, needs_rows)
        if wrapper is None or not wrapper.hold(captured):
            current.deliver(captured, asked=asked)
    elif not isinstance(error, StopIteration):
        current.fail(None if current.about.stream else indices, fetched)
    elif wrapper is None or current is not wrapper.current:
        current.end()

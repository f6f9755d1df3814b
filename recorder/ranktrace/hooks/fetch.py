"""Watches each fetch, in the rank or in a worker, and carries what a worker saw back with its batch."""

import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ranktrace.capture.failures import describe_failure
from ranktrace.capture.fetching import WatchedCollator
from ranktrace.capture.large_fields import digest_large_fields
from ranktrace.capture.randomness import random_generators, random_state
from ranktrace.encode.records import Fetched
from ranktrace.runtime import guard, state
from ranktrace.runtime.patching import Watch, replace, watch
from ranktrace.runtime.recording import Recording

MOST_UNCLAIMED = 4096  # abandoned passes leave some behind

_worker_id = -1
_fetchers: list[type] = []
_from_workers: dict[tuple[int, int], Fetched] = {}


def install(torch: ModuleType) -> None:
    utilities = torch.utils.data._utils
    for kind in (utilities.fetch._MapDatasetFetcher, utilities.fetch._IterableDatasetFetcher):
        _watch_fetcher(kind)
    watch(torch.utils.data.dataloader._DatasetKind, "create_fetcher", _fetcher_made)
    replace(utilities.worker, "_worker_loop", watch_worker)


def _watch_fetcher(kind: type) -> None:
    _fetchers.append(kind)
    watch(kind, "fetch", _fetch)


def _fetcher_made(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    """A library may put a fetcher of its own in the place of torch's."""
    fetcher, error = yield
    if error is None and not isinstance(fetcher, tuple(_fetchers)):
        _watch_fetcher(type(fetcher))


def take_from_worker(workers: list[Any], task: int | None) -> Fetched | None:
    for worker in workers:
        if fetched := _from_workers.pop((worker.pid, task or 0), None):
            return fetched
    return None


def _fetch(recording: Recording, fetcher: Any, *args: Any, **kwargs: Any) -> Watch:
    thread = state.thread
    if thread.in_fetch:
        thread.fetched, outer = None, thread.fetched
        yield
        thread.fetched = outer
        return
    thread.fetched = fetched = Fetched(_worker_id)
    before = {}
    if not isinstance(fetcher.collate_fn, WatchedCollator):
        fetcher.collate_fn = WatchedCollator(fetcher.collate_fn, fetcher.auto_collation, recording, fetcher.dataset)
        before = {name: (found, random_state(found)) for name, found in random_generators(fetcher.dataset).items()}
    fetcher.collate_fn.expect(fetcher.dataset, [*args, *kwargs.values()][0])
    # Only for the fetch: a stateful loader asks its fetcher's dataset for its state.
    stand_in = fetcher.collate_fn.watched_dataset
    if stand_in is not None and fetcher.dataset is stand_in.dataset:
        fetcher.dataset = stand_in
    thread.in_fetch = True
    batch, error = yield
    thread.in_fetch, thread.drawn = False, None
    if stand_in is not None and fetcher.dataset is stand_in:
        fetcher.dataset = stand_in.dataset
    if isinstance(error, StopIteration):
        thread.fetched = None
    elif error is not None:
        fetched.failure = describe_failure(error, "fetch")
    elif before:
        fetched.random = {name: (start, random_state(found) != start) for name, (found, start) in before.items()}
    if error is None and recording.is_worker:
        digest_large_fields(batch, fetched)


def _arrive(process: int, task: int, fetched: Fetched, data: Any) -> Any:
    _from_workers[process, task] = fetched
    if len(_from_workers) > MOST_UNCLAIMED:
        _from_workers.pop(next(iter(_from_workers)), None)
    return data


class _Parcel:
    """Unpickles as the batch itself, and leaves the fetch's facts behind, so torch sees nothing new."""

    def __init__(self, task: int, fetched: Fetched, data: Any) -> None:
        self._contents = (os.getpid(), task, fetched, data)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._contents


class _WorkerQueue:
    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        fetched, state.thread.fetched = state.thread.fetched, None
        if fetched is not None and type(item) is tuple and len(item) == 2 and type(item[0]) is int:
            item = (item[0], _Parcel(item[0], fetched, item[1]))
        self._queue.put(item, *args, **kwargs)


def watch_worker(loop: Callable[..., None]) -> Callable[..., None]:
    def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        global _worker_id
        assert state.recording is not None
        state.recording.is_worker = True
        state.thread.fetched = None
        bound = inspect.signature(loop).bind(*args, **kwargs)
        _worker_id = bound.arguments["worker_id"]
        bound.arguments["data_queue"] = _WorkerQueue(bound.arguments["data_queue"])
        return bound

    def worker_loop(*args: Any, **kwargs: Any) -> None:
        bound = guard.attempt(enter, args, kwargs) if state.recording else None
        return loop(*bound.args, **bound.kwargs) if bound else loop(*args, **kwargs)

    return worker_loop

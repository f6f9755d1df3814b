"""Reads the rest of the training data and the job's other loaders, with no model."""

import sys
import time
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from ranktrace.capture.datasets import View, view_of
from ranktrace.capture.passes import Pass
from ranktrace.format.events import ReadingLimit
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch
from ranktrace.runtime.recording import Recording
from ranktrace.settings import ENDLESS_BATCHES

PROGRESS_SECONDS = 2.0
QUIET_SECONDS = 0.1


class _Passes(list[Pass]):
    pass


class _Loaders(list[weakref.ref[Any]]):
    """In the order in which they were made, which is the same on every rank."""


def pass_began(begun: Pass) -> None:
    begun.recording.notes(_Passes).append(begun)


def loader_made(recording: Recording, loader: Any, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None and not state.thread.in_fetch:
        recording.notes(_Loaders).append(weakref.ref(loader))


def replace_loaders(recording: Recording, old: list[Any], new: Any) -> None:
    """For the adapter of a library that rebuilds a loader. The job may keep the old one, and never read it."""
    loaders = recording.notes(_Loaders)
    loaders[:] = [each for each in loaders if not any(each() is loader for loader in (*old, new))]
    loaders.append(weakref.ref(new))


def _say(recording: Recording, text: str) -> None:
    if recording.is_first_rank:
        print(f"ranktrace: preflight {text}", file=sys.stderr, flush=True)


def _read(recording: Recording, batches: Iterator[Any], what: str, count: int = 0) -> None:
    """`count` batches were read before."""
    given, samples, current = recording.settings.preflight_batches, 0, None
    next_word = time.monotonic() + PROGRESS_SECONDS
    for _ in batches:
        count, latest = count + 1, recording.latest
        if latest is not None and isinstance(latest.owner, Pass):
            samples, current = samples + latest.rows, latest.owner
        # A dataset of known length is read to its end, though its sampler may have none.
        may_be_endless = current is None or samples >= (current.about.length or 0)
        is_at_limit = count >= given if given else count >= ENDLESS_BATCHES and may_be_endless
        if is_at_limit and not (current and current.has_ended):
            recording.event(ReadingLimit(current.id if current else -1, count))
            _say(recording, f"stopped reading {what} at its limit of {count:,} batches")
            return
        if time.monotonic() > next_word:
            next_word = time.monotonic() + PROGRESS_SECONDS
            total = f" of {current.loader.length:,}" if current and current.loader.length else ""
            _say(recording, f"has read {count:,}{total} batches of {what}")


def _dataset(view: View) -> Hashable:
    return *view.roots, None if view.is_whole else view.number()


def _wait_for_prefetchers(recording: Recording) -> None:
    """A thread of the job's may be inside a loader, until its queue is full."""
    for _ in range(50):
        latest = recording.latest
        time.sleep(QUIET_SECONDS)
        if recording.latest is latest:
            return


def read_the_rest(recording: Recording) -> None:
    _say(recording, "has stopped the training, and reads the rest of the data without the model")
    _wait_for_prefetchers(recording)
    passes = [each for each in recording.notes(_Passes) if not each.about.feeds]
    # A loader that is zipped with the trained one has kept step with it.
    trained_batches = min((each.batches for each in passes if each.used), default=0)
    training = [each for each in passes if each.trains or each.batches >= trained_batches > 1]
    for each in training:
        if not each.has_ended and (batches := each.iterator()) is not None:
            _read(recording, batches, "the training data", each.batches)

    recording.library_phase = lambda: "preflight"
    held = recording.library_loaders() if recording.library_loaders else []
    read = {_dataset(each.view) for each in passes if each.has_ended or each in training}
    for reference in recording.notes(_Loaders)[::-1]:  # the last over a dataset is the one that is used
        if (loader := reference()) is not None and (dataset := _dataset(view_of(loader.dataset))) not in read:
            read.add(dataset)
            _read(recording, iter(loader), "another loader")
    del held

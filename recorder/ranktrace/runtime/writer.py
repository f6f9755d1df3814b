"""The background thread that turns queued snapshots into Arrow files. The job's threads never touch the disk."""

import _thread
import contextlib
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import pyarrow as pa

from ranktrace.format.arrow import build_from_rows
from ranktrace.format.events import KINDS, End, Event, Gap, Resting, event_values
from ranktrace.runtime import guard
from ranktrace.runtime.storing.store import Store

FLUSH_SECONDS, PULSE_SECONDS = 0.8, 5.0
SLOWEST_FLUSH_SECONDS = 10.0
DISK_SHARE = 0.25  # of the time; a disk that would be busy for longer is flushed to less often
WAKE_BYTES = 16 * 2**20  # a writer that is woken in mid-step competes with the job for the GIL
GROUP_BYTES = 8 * 2**20
QUEUE_BYTES = 48 * 2**20
BACKLOG_BYTES = 16 * 2**20  # of compressed rows that the disk has refused
FACT_BYTES = 16 * 2**20  # of events and the like that are kept while rows are given up
DEVICE_BYTES = 512 * 2**20  # of copies that a device has yet to finish
PATIENCE_SECONDS = 2.0  # how long a stalled disk may hold the job up, once, before rows are given up
LATER_PATIENCE_SECONDS = 0.05
CLOSE_SECONDS = 5.0
BUSY_SECONDS = 60.0  # the most that is added to either wait while the writer is at work, and not stuck on the disk
LAST_TRIES_SECONDS = 1.0  # at the end, for a device to finish and for the disk to recover
QUIET_SECONDS = 30.0  # of failed writes, before the user is told
ITEM_BYTES = 1024  # a generous guess at the Python objects of one queued item

# Later rows refer to these, so they are kept while others are given up.
_FACTS = ("events", "views", "sources", "records")

# What a job yields: a table's name, with a batch or a single row.
Output = tuple[str, pa.RecordBatch | tuple[Any, ...]]


class Job(Protocol):
    """Snapshots that the writer digests later. Jobs with the same `encoder` are encoded together."""

    size: int

    @property
    def encoder(self) -> Callable[[list[Any]], Iterable[Output]]: ...

    def ready(self) -> bool: ...


# Held while pyarrow runs, so that a fork never copies one of its locks in the locked state.
encoding = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=encoding.acquire,
        after_in_parent=encoding.release,
        after_in_child=encoding._at_fork_reinit,  # type: ignore[attr-defined]
    )


def event_row(event: Event) -> Output:
    return "events", event_values(event)


def _cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or type(error).__name__


class Writer:
    def __init__(self, store: Store, on_idle: Callable[[float], Output | None], step: Callable[[], int]) -> None:
        self._store, self._on_idle, self._step = store, on_idle, step
        self._folder = store.folder.path
        self._queue: deque[Output | Job] = deque()
        self._waiting: list[Job] = []  # their values are still on a device
        self._queued_bytes = self._taken_bytes = self._flushed_bytes = 0
        self._wake, self._drained = threading.Event(), threading.Event()
        self._ended, self._compacted = threading.Event(), threading.Event()
        self._closing = self.stopped = False
        self._is_encoding = self._has_stalled = self._has_complained = False
        self._encoded_at = self._touched_at = self._failing_since = 0.0
        self._write_seconds: deque[float] = deque([0.0], maxlen=2)
        self._error: OSError | None = None  # of the last write
        self._refusal: str | None = None  # why rows are given up, while they are
        self._gap: Gap | None = None  # those that were given up so far
        self._fact_bytes = 0  # of what was kept meanwhile
        # Not a threading.Thread: a job may join every one of those before it exits.
        self._thread_id = _thread.start_new_thread(self._run, ())

    @property
    def tokens_capped(self) -> bool:
        return self._store.tokens_capped

    def put(self, item: Output | Job, size: int = 0) -> None:
        if self.stopped:
            return
        if refusal := self._refusal:
            self._keep_if_fact(item, size, refusal)
            return
        self._queue.append(item)
        self._queued_bytes += size + ITEM_BYTES
        if self._queued_bytes - self._taken_bytes > WAKE_BYTES and threading.get_ident() != self._thread_id:
            self._drained.clear()
            self._wake.set()
            patience = LATER_PATIENCE_SECONDS if self._has_stalled else PATIENCE_SECONDS
            if self._is_queue_full and not self._wait(self._drained, patience, BUSY_SECONDS):
                self._refusal, self._has_stalled = "stalled", True

    def write_now(self, seconds: float) -> None:
        """Wait at most this long for what is queued to reach the disk. Values still on a device are not waited for."""
        queued, deadline = self._queued_bytes, time.monotonic() + seconds
        self._wake.set()
        while self._flushed_bytes < queued and not (self.stopped or self._refusal) and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self._wait(self._ended, PATIENCE_SECONDS if self._refusal else CLOSE_SECONDS, BUSY_SECONDS):
            self._wait(self._compacted, CLOSE_SECONDS, CLOSE_SECONDS)  # the trace is whole without it
        else:
            guard.warn_once(f"writing to {self._folder} has stalled")

    @property
    def _is_queue_full(self) -> bool:
        return self._queued_bytes - self._flushed_bytes > QUEUE_BYTES

    def _keep_if_fact(self, item: Output | Job, size: int, cause: str) -> None:
        is_fact = isinstance(item, tuple) and item[0] in _FACTS
        if is_fact and self._fact_bytes < FACT_BYTES:
            self._queue.append(item)
            self._fact_bytes += size + ITEM_BYTES
            return
        if is_fact:  # later rows would make no sense without it
            self.stopped = True
        step, gap = self._step(), self._gap
        if gap is None:
            # It is written with no end first, in case the process is killed before it has one.
            self._queue.append(event_row(Gap("writer", cause, step)))
            guard.warn_once(f"cannot write to {self._folder} ({cause}), so steps are left out until it can")
        self._gap = Gap("writer", cause, gap.first_step if gap else step, step)

    def _wait(self, event: threading.Event, seconds: float, busy_seconds: float) -> bool:
        """Give the disk this long, or at the end this long for each file. Time spent encoding is no stall."""
        deadline, left = time.monotonic() + seconds + busy_seconds, seconds
        while not event.wait(left):
            now = time.monotonic()
            active_at = max(self._encoded_at, self._store.folder.answered_at if self._closing else 0.0)
            left = seconds if self._is_encoding else active_at + seconds - now
            if left <= 0 or now > deadline:
                return False
        return True

    def _run(self) -> None:
        # The first flushes come quickly, so that a rank that is killed at once still leaves a trace.
        interval, busy_at = FLUSH_SECONDS / 16, time.monotonic()
        try:
            while not self._closing:
                if self._queue or self._refusal:
                    busy_at = time.monotonic()
                elif not self.stopped and (row := self._on_idle(time.monotonic() - busy_at)):
                    self._queue.append(row)
                self._flush()
                self._show_life(time.monotonic() - busy_at)
                # By the clock, so that ranks flush together. Each rank that pauses alone holds all the others up.
                self._wake.wait(interval - time.time() % interval)
                self._wake.clear()
                interval = min(2 * interval, self._flush_seconds())
            self._finish()
        except Exception as error:
            self.stopped = True
            self._queue.clear()
            self._waiting = []
            guard.warn_once(f"cannot write to {self._folder} ({error}), so recording stops")
            with contextlib.suppress(Exception):
                with encoding:
                    self._store.give_up(_cause_of(error))
                self._store.write()
        finally:
            self._ended.set()
            self._compacted.set()

    def _flush_seconds(self) -> float:
        """One slow write does not make a slow disk."""
        return max(FLUSH_SECONDS, min(min(self._write_seconds) / DISK_SHARE, SLOWEST_FLUSH_SECONDS))

    def _show_life(self, idle_seconds: float) -> None:
        """By changes to its files, `watch` tells a rank that is stuck from one that was killed."""
        if idle_seconds > PULSE_SECONDS and time.monotonic() - self._touched_at > PULSE_SECONDS:
            self._touched_at = time.monotonic()
            if self._store.folder.can_append:
                self._store.touch()
            else:
                self._flush(even_if_empty=True)

    def _flush_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LAST_TRIES_SECONDS
        self._flush()
        while not is_done() and time.monotonic() < deadline:
            time.sleep(0.01)
            self._flush()

    def _finish(self) -> None:
        self._flush_until(lambda: not self._waiting)
        if self._waiting:
            self._queue.append(event_row(Gap("device", "unfinished")))
        self._refusal = None
        if not self.stopped:
            self._queue.append(event_row(End()))
        self._flush_until(lambda: not self._store.is_behind)
        if self._error:
            raise self._error
        self._ended.set()
        with encoding:
            self._store.finish()
        try:
            self._store.write()
            self._store.tidy(is_last=True)
        except FileNotFoundError:
            guard.warn_once(f"files in {self._folder} have been deleted")
        except OSError:
            pass  # the journal has it all

    def _flush(self, even_if_empty: bool = False) -> None:
        self._taken_bytes = taken = self._queued_bytes
        items = [*self._waiting, *(self._queue.popleft() for _ in range(len(self._queue)))]
        if self._gap and not (self._refusal or self.stopped):
            items.append(event_row(self._gap))
            self._gap = None
        if items or even_if_empty or self._store.is_behind:
            self._is_encoding = True
            try:
                with encoding:
                    self._encode(items, even_if_empty or self._store.is_behind)
                    del items
            finally:
                self._encoded_at, self._is_encoding = time.monotonic(), False
        if self._store.is_behind:
            self._write()
        # The job never waits for a device, so what a stuck one holds is given up instead.
        if sum(job.size + ITEM_BYTES for job in self._waiting) > DEVICE_BYTES:
            self._waiting = []
            self._queue.append(event_row(Gap("device", "behind")))
        self._flushed_bytes = taken
        self._decide_on_rows()
        self._drained.set()

    def _write(self) -> None:
        began = time.monotonic()
        try:
            self._store.write()
        except OSError as error:
            if self._error is None:
                self._failing_since = began
            self._error = error.with_traceback(None)
        else:
            self._error = None
            with contextlib.suppress(OSError):  # it is tried again after the next write
                self._store.tidy()
            self._write_seconds.append(time.monotonic() - began)
        if self._error and began - self._failing_since > QUIET_SECONDS and not (self._has_complained or guard.warned):
            self._has_complained = True
            with contextlib.suppress(Exception):
                problem = f"cannot write to {self._folder} ({_cause_of(self._error)})"
                print(f"ranktrace: {problem}. The job goes on, and so do the tries.", file=sys.stderr)

    def _decide_on_rows(self) -> None:
        """Whether there is room for more: in the folder, and in memory while the disk fails."""
        if self._store.is_full and not self.stopped:
            self.stopped = True
            guard.warn_once(f"{self._folder} has reached --max-size, so recording stops")
        if self._error and self._store.backlog > BACKLOG_BYTES:
            self._refusal = _cause_of(self._error)
        elif self._refusal and not self._is_queue_full:
            self._refusal, self._fact_bytes = None, 0

    def _encode(self, items: list[Output | Job], even_if_empty: bool) -> None:
        outputs: list[Output] = []
        jobs = defaultdict(list)
        self._waiting, size = [], 0
        for item in items:
            if isinstance(item, tuple):
                outputs.append(item)
            elif item.ready():
                # A few megabytes at a time, so that a backlog does not multiply into temporary arrays.
                size += item.size
                jobs[item.encoder, size // GROUP_BYTES].append(item)
            else:
                self._waiting.append(item)
        for (encoder, _), group in jobs.items():
            try:
                outputs.extend(encoder(group))
            except Exception as error:
                guard.report_fault(encoder.__name__, error)
        batches, rows = [], defaultdict(list)
        for table, output in outputs:
            if isinstance(output, tuple):
                rows[table].append(output)
            else:
                batches.append((table, output))
        batches += [(table, build_from_rows(table, own)) for table, own in rows.items()]
        if batches or even_if_empty:
            self._store.add(batches, any(kind == KINDS[Resting] for _, kind, _ in rows["events"]))

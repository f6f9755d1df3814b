"""The background thread that turns queued snapshots into Arrow files. The job's threads never touch the disk."""

import _thread
import contextlib
import json
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import pyarrow as pa

from ranktrace.format.arrow import Encoder, build_from_rows
from ranktrace.format.events import KINDS, End, Event, Flush, Gap, to_json
from ranktrace.runtime import guard

FLUSH_SECONDS, PULSE_SECONDS = 0.8, 5.0
WAKE_BYTES = 4 * 2**20
GROUP_BYTES = 8 * 2**20
QUEUE_BYTES = 48 * 2**20
DEVICE_BYTES = 512 * 2**20  # of copies that a device has yet to finish
PATIENCE_SECONDS = 2.0  # how long a full queue may hold the job up, once, before recording stops
CLOSE_SECONDS = 5.0
BUSY_SECONDS = 60.0  # the most that is added to either wait while the writer is at work, and not stuck on the disk
ITEM_BYTES = 1024  # a generous guess at the Python objects of one queued item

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
    return "events", (time.time(), KINDS[type(event)], to_json(event))


def _flush_row(sizes: dict[str, int]) -> tuple[Any, ...]:
    return time.time(), KINDS[Flush], json.dumps(sizes)


def _open_existing(path: str, flags: int) -> int:
    # A file that was deleted must not come back without its beginning.
    return os.open(path, flags & ~os.O_CREAT)


class Writer:
    def __init__(self, folder: str, on_idle: Callable[[float], Output | None]) -> None:
        self._folder, self._on_idle = folder, on_idle
        self._queue: deque[Output | Job] = deque()
        self._waiting: list[Job] = []  # their values are still on a device
        self._encoders: dict[str, Encoder] = {}
        self._queued_bytes = self._taken_bytes = self._flushed_bytes = 0
        self._sizes: dict[str, int] = {}  # of each file, as of the last whole flush
        self._wake, self._drained = threading.Event(), threading.Event()
        self._finished = threading.Event()
        self._closing = self.stopped = False
        self._is_encoding = False
        self._encoded_at = self._touched_at = 0.0
        # Not a threading.Thread: a job may join every one of those before it exits.
        self._thread_id = _thread.start_new_thread(self._run, ())

    def put(self, item: Output | Job, size: int = 0) -> None:
        if self.stopped:
            return
        self._queue.append(item)
        self._queued_bytes += size + ITEM_BYTES
        if self._queued_bytes - self._taken_bytes > WAKE_BYTES and threading.get_ident() != self._thread_id:
            self._drained.clear()
            self._wake.set()
            if self._queued_bytes - self._flushed_bytes > QUEUE_BYTES and not self._wait(
                self._drained, PATIENCE_SECONDS
            ):
                self.stopped = True
                self._queue.append(event_row(Gap("writer", "stalled")))
                guard.warn_once(f"writing to {self._folder} has stalled, so recording stops")

    def write_now(self, seconds: float) -> None:
        """Wait at most this long for what is queued to reach the disk. Values still on a device are not waited for."""
        queued, deadline = self._queued_bytes, time.monotonic() + seconds
        self._wake.set()
        while self._flushed_bytes < queued and not self.stopped and time.monotonic() < deadline:
            time.sleep(0.001)

    def stored_bytes(self, table: str) -> int:
        return self._encoders[table].size if table in self._encoders else 0

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if not self._wait(self._finished, PATIENCE_SECONDS if self.stopped else CLOSE_SECONDS):
            guard.warn_once(f"writing to {self._folder} has stalled")

    def _wait(self, event: threading.Event, seconds: float) -> bool:
        """Give the disk this long. A busy machine may take longer to encode a backlog, and that is no stall."""
        deadline, left = time.monotonic() + seconds + BUSY_SECONDS, seconds
        while not event.wait(left):
            now = time.monotonic()
            left = seconds if self._is_encoding else self._encoded_at + seconds - now
            if left <= 0 or now > deadline:
                return False
        return True

    def _run(self) -> None:
        # The first flushes come quickly, so that a rank that is killed at once still leaves a trace.
        interval, busy_at = FLUSH_SECONDS / 16, time.monotonic()
        try:
            os.makedirs(self._folder)
            while not self._closing:
                if self._queue:
                    busy_at = time.monotonic()
                elif row := self._on_idle(time.monotonic() - busy_at):
                    self._queue.append(row)
                self._flush()
                self._show_life(time.monotonic() - busy_at)
                # By the clock, so that ranks flush together. Each rank that pauses alone holds all the others up.
                self._wake.wait(interval - time.time() % interval)
                self._wake.clear()
                interval = min(2 * interval, FLUSH_SECONDS)
            self._finish()
        except Exception as error:
            self.stopped = True
            self._queue.clear()
            guard.warn_once(f"cannot write to {self._folder} ({error}), so recording stops")
            with contextlib.suppress(Exception):
                self._mark_gap(getattr(error, "strerror", None) or type(error).__name__)
        finally:
            self._finished.set()

    def _show_life(self, idle_seconds: float) -> None:
        """By the stamp on its events, `watch` tells a rank that is stuck from one that was killed."""
        if idle_seconds > PULSE_SECONDS and time.monotonic() - self._touched_at > PULSE_SECONDS:
            self._touched_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._path("events"))

    def _mark_gap(self, cause: str) -> None:
        """Take back the flush that failed, which may free just enough room to say so."""
        for table in self._encoders:
            with contextlib.suppress(OSError):
                if os.path.getsize(self._path(table)) > (size := self._sizes.get(table, 0)):
                    os.truncate(self._path(table), size)
        sizes = {table: size for table, size in self._sizes.items() if table != "events"}
        rows = [event_row(Gap("writer", cause))[1], _flush_row(sizes)]
        with encoding:
            self._encoders["events"].add(build_from_rows("events", rows))
        self._append("events", self._encoders["events"].take())

    def _finish(self) -> None:
        deadline = time.monotonic() + 1
        self._flush()
        while self._waiting and time.monotonic() < deadline:
            time.sleep(0.01)
            self._flush()
        if self._waiting:
            self._queue.append(event_row(Gap("device", "unfinished")))
        if not self.stopped:
            self._queue.append(event_row(End()))
        self._flush()
        for table, encoder in self._encoders.items():
            with encoding:
                encoder.finish()
            self._append(table, encoder.take())

    def _flush(self) -> None:
        self._taken_bytes = taken = self._queued_bytes
        items = [*self._waiting, *(self._queue.popleft() for _ in range(len(self._queue)))]
        if items:
            self._is_encoding = True
            try:
                with encoding:
                    encoded = self._encode(items)
                    del items
            finally:
                self._encoded_at, self._is_encoding = time.monotonic(), False
            for table, data in encoded.items():
                self._append(table, data)
            self._sizes |= {table: self._encoders[table].size for table in encoded}
        # The job never waits for a device, so what a stuck one holds is given up instead.
        if sum(job.size + ITEM_BYTES for job in self._waiting) > DEVICE_BYTES:
            self._waiting = []
            self._queue.append(event_row(Gap("device", "behind")))
        self._flushed_bytes = taken
        self._drained.set()

    def _encode(self, items: list[Output | Job]) -> dict[str, bytes]:
        """The new bytes of each file, with the events last: they end with the flush that vouches for the rest."""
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
        if not outputs:
            return {}
        rows = defaultdict(list)
        for table, output in outputs:
            if isinstance(output, tuple):
                rows[table].append(output)
            else:
                self._encoder(table).add(output)
        events = rows.pop("events", [])
        for table, own in rows.items():
            self._encoder(table).add(build_from_rows(table, own))
        encoded = {table: encoder.take() for table, encoder in self._encoders.items() if table != "events"}
        events.append(_flush_row({table: self._encoders[table].size for table in encoded}))
        self._encoder("events").add(build_from_rows("events", events))
        return encoded | {"events": self._encoders["events"].take()}

    def _encoder(self, table: str) -> Encoder:
        if table not in self._encoders:
            self._encoders[table] = Encoder(table)
        return self._encoders[table]

    def _path(self, table: str) -> str:
        return os.path.join(self._folder, f"{table}.arrow")

    def _append(self, table: str, data: bytes) -> None:
        # Opened for each flush: forked children inherit nothing, and network filesystems publish on close.
        if data:
            opener = _open_existing if table in self._sizes else None
            with open(self._path(table), "ab", buffering=0, opener=opener) as file:
                view = memoryview(data)
                while view:
                    view = view[file.write(view) :]

"""One process's recording: who it is, where it has got to, and the way to its writer."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ranktrace import __version__
from ranktrace.capture.failures import describe_failure, describe_stack
from ranktrace.format.digest import digest_bytes
from ranktrace.format.tables import FORMAT_VERSION
from ranktrace.runtime import state
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.writer import Job, Output, Writer, event_row
from ranktrace.settings import Settings, unique_name

if TYPE_CHECKING:
    from ranktrace.capture.passes import BatchRef

STALL_SECONDS = 2.0
MOST_GAPS = 20
_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "datasets", "lightning", "torchdata", "deepspeed")


class Recording:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.started = time.time()
        self.forked = False
        self.is_worker = False  # loader workers write nothing: what they see travels with their batches
        self.group_rank: tuple[int, int] | None = None  # rank and world size, once this process joins a group

        self.optimizer_steps = 0
        self.last_optimizer = 0
        self.batch_since_step = False
        self.library_step: Callable[[], int] | None = None
        self.library_phase: Callable[[], str | None] | None = None
        self.open_joins = 0
        self.ignore_index = -1
        self.encoder_decoder = False
        self.largest_dataset = 0
        self.delivered_rows = 0
        self.has_loader = self.has_evaluated = False

        self.latest: BatchRef | None = None  # the last batch delivered
        self.consumed: BatchRef | None = None  # the batch of the last model call
        self.delivered: dict[int, tuple[Any, BatchRef]] = {}  # recent batches, by the ids of their tensors
        self.probed: deque[BatchRef] = deque()  # those of them that keep copies of their fields, oldest first
        self.objects: SideTable[Any] = SideTable()  # what has been recorded about models, groups and views
        self.seen: dict[Any, Any] = {}  # the same for things known by value
        self.structures: dict[Any, Any] = {}
        self.counts: Counter[Any] = Counter()
        self.lock = threading.RLock()

        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._writer: Writer | None = None
        self._identity: dict[str, Any] = {}
        self._failure: tuple[int, type] | None = None
        self._next_stall = STALL_SECONDS

    @property
    def step(self) -> int:
        return self.library_step() if self.library_step else self.optimizer_steps + 1

    @property
    def place(self) -> tuple[int, int]:
        """The pass and batch delivered last."""
        return (self.latest.pass_id, self.latest.batch) if self.latest else (-1, -1)

    @property
    def is_first_rank(self) -> bool:
        """What every rank holds alike, only this one stores."""
        return not (self.group_rank or _launcher_rank() or (0, 1))[0]

    @property
    def tokens_capped(self) -> bool:
        return self._writer is not None and self._writer.stored_bytes("sequences") >= self.settings.token_cap

    def number(self, kind: str) -> int:
        return next(self._numbers[kind])

    def put(self, item: Output | Job, size: int = 0) -> None:
        if not self.is_worker:
            (self._writer or self._open()).put(item, size)

    def write_now(self, seconds: float) -> None:
        if self._writer is not None:
            self._writer.write_now(seconds)

    def event(self, kind: str, /, **data: Any) -> None:
        self.put(event_row(kind, data))

    def gap(self, where: str, cause: str) -> None:
        self.counts["gaps"] += 1
        if self.counts["gaps"] <= MOST_GAPS:
            self.event("gap", where=where, cause=cause)

    def fail(self, error: BaseException, how: str) -> None:
        """Record an exception that was `uncaught`, led to an `exit`, or ended a `thread`."""
        if self._failure != (id(error), type(error)):
            self._failure = (id(error), type(error))
            self.event("failure", how=how, step=self.step, place=self.place, **describe_failure(error, self))

    def identify(self) -> None:
        """Write who this process is, if that has changed. A rank is often known only after the first event."""
        identity = self._describe_process()
        if identity != self._identity:
            self._identity = identity
            self.event("process", **identity)

    def note_group(self) -> None:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.group_rank = (distributed.get_rank(), distributed.get_world_size())
            self.identify()

    def close(self, error: BaseException | None = None) -> None:
        # A script may have replaced sys.excepthook, but Python keeps its uncaught exception all the same.
        interactive = hasattr(sys, "ps1") or "IPython" in sys.modules or "pytest" in sys.modules
        error = error or (None if interactive else getattr(sys, "last_value", None))
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.fail(error, "uncaught")
        if self._writer is not None:
            self.identify()
            self._writer.close()
        # Snapshots are let go now, and not by a later garbage collection that may run in a forked worker.
        self.latest = self.consumed = None
        self.delivered.clear()
        self.probed.clear()

    def _open(self) -> Writer:
        with self.lock:
            if self._writer is None:
                rank = self._describe_process()["rank"]
                name = "process" if rank is None else f"rank-{rank}"
                self._writer = Writer(os.path.join(self.settings.folder, f"{name}-{unique_name()}"), self._note_stall)
                self.identify()
        return self._writer

    def _describe_process(self) -> dict[str, Any]:
        multiprocessing = sys.modules.get("multiprocessing")
        child = self.forked or bool(multiprocessing and multiprocessing.parent_process())
        # Children inherit RANK, so only joining a group makes one of them a rank.
        rank, world = self.group_rank or (None if child else _launcher_rank()) or (None, 1)
        return {
            "format": FORMAT_VERSION,
            "recorder": __version__,
            "run": self.settings.run_id or _launcher_run(),
            "run_named": self.settings.run_id is not None,
            "master": _master(),
            "launch": self.settings.launch,
            "restart": _number("TORCHELASTIC_RESTART_COUNT") or _number("SLURM_RESTART_COUNT") or 0,
            "started": self.started,
            "rank": rank,
            "world": world,
            "in_group": self.group_rank is not None,
            "child": child,
            "layout": self.settings.layout,
            "id_field": self.settings.id_field,
            "missing_hooks": list(state.missing_hooks),
            "versions": {
                name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if sys.modules.get(name)
            },
        }

    def _note_stall(self, idle_seconds: float) -> Output | None:
        if idle_seconds < STALL_SECONDS:
            self._next_stall = STALL_SECONDS
        if idle_seconds < self._next_stall:
            return None
        self._next_stall *= 4
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return event_row("stall", {"seconds": round(idle_seconds), "frames": describe_stack(frame)})


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _launcher_rank() -> tuple[int, int] | None:
    rank, world = _number("RANK"), _number("WORLD_SIZE")
    return (rank, world) if rank is not None and world and rank < world else None


def _master() -> int | None:
    """Tells apart runs that go on at once under one run id."""
    address = os.environ.get("MASTER_ADDR")
    return digest_bytes(os.fsencode(f"{address}:{os.environ.get('MASTER_PORT')}")) >> 33 if address else None


def _launcher_run() -> str:
    rendezvous = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if rendezvous != "none":
        return rendezvous
    # Not MASTER_ADDR: nodes may know one master by different names.
    return os.environ.get("SLURM_JOB_ID") or (f"port-{port}" if (port := _number("MASTER_PORT")) else "")

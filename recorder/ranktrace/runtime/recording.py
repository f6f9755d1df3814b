"""One process's recording: who it is, where it has got to, and the way to its writer."""

import itertools
import os
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from ranktrace.format.events import Event, Frame, Gap, ProcessInfo, Stall
from ranktrace.format.tables import CONTENTS_VERSION, FORMAT_VERSION
from ranktrace.runtime import guard, launchers, stacks
from ranktrace.runtime.side_table import SideTable
from ranktrace.runtime.sites import is_library, is_recorder
from ranktrace.runtime.storing.store import Store
from ranktrace.runtime.writer import Job, Output, Writer, event_row
from ranktrace.settings import Settings, __version__, unique_name

if TYPE_CHECKING:
    from ranktrace.tensors.snapshot import Snapshot

Notes = TypeVar("Notes")

STALL_SECONDS = 2.0
MOST_GAPS = 20
MOST_EARLY_EVENTS = 1024
MOST_FRAMES = 40


@dataclass(eq=False)
class PassUse:
    trains: bool = False  # an optimizer has stepped on one of its batches
    used: int = 0  # batches that a model or a backward pass has come to
    has_gradients: bool = False  # a model was called on one of its batches with gradients on


@dataclass(eq=False, slots=True)
class BatchRef:
    """What later hooks need to know of a delivered batch."""

    owner: PassUse
    pass_id: int
    batch: int
    containers: dict[str, str]
    paths: tuple[str, ...]
    rows: int  # one for each sample, where those were counted
    copies: "dict[str, Snapshot] | None" = None  # of its small fields, while it is among the latest
    gathered: "tuple[Snapshot, ...]" = ()  # a few columns of the embeddings that this rank sent for it
    matched: bool = False  # a model was given one of its tensors
    is_evaluated: bool = False  # a model was called on it, and not to learn
    is_scored: bool = False  # and then a loss was reduced, which generating from a prompt never does
    is_probed: bool | None = None  # decided when it is first used
    part: tuple[int, bool] | None = None  # of its latest slice: how many such make a field, and whether it is the first
    calls: int = 0
    spent_at: tuple[int, int] | None = None  # the latest batch at its last backward pass, if no call came since
    backwards: int = 0
    probes: int = 0
    lookups: int = 0


def describe_frame(frame: FrameType, line: int) -> Frame:
    path = frame.f_code.co_filename
    return Frame(path, line, frame.f_code.co_name, is_library(path))


class Recording:
    on_step: Callable[["Recording"], None] | None = None  # set by `preflight`

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.started = time.time()
        self.forked = False
        self.is_worker = False  # loader workers write nothing: what they see travels with their batches
        self.group_rank: tuple[int, int] | None = None  # rank and world size, once this process joins a group

        self.optimizer_steps = 0
        self.last_optimizer = 0
        self.batch_since_step = self.learnt_since_step = False
        self.has_optimizer = self.has_new_optimizer = False  # one was made: ever, and since the last step
        self.library_step: Callable[[], int] | None = None
        self.library_phase: Callable[[], str | None] | None = None
        self.library_loaders: Callable[[], list[Any]] | None = None  # makes those that it would evaluate on
        self.open_joins = 0
        self.ignore_index = -1
        self.encoder_decoder = False
        self.largest_dataset = 0
        self.delivered_rows = 0
        self.has_loader = False
        self.last_evaluation: int | None = None  # the pass of the last model call that was not made to learn

        self.latest: BatchRef | None = None  # the last batch delivered
        self.consumed: BatchRef | None = None  # the batch of the last model call
        self.learning: BatchRef | None = None  # and of the last with gradients
        self.origins: SideTable[BatchRef] = SideTable()  # by tensor: the batch that it is a field of, or a copy of one
        self.received: SideTable[int] = SideTable()  # by tensor: the broadcast that last filled it, or its source
        self.objects: SideTable[Any] = SideTable()  # what has been recorded about models, groups and views
        self.counts: Counter[Hashable] = Counter()
        self.lock = threading.RLock()

        self._notes: dict[Any, Any] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._writer: Writer | None = None
        self._early: deque[Event] = deque(maxlen=MOST_EARLY_EVENTS)
        self._identity: ProcessInfo | None = None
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
        return not (self.group_rank or launchers.rank() or launchers.task() or (0, 1))[0]

    @property
    def has_evaluated(self) -> bool:
        return self.last_evaluation is not None

    @property
    def is_open(self) -> bool:
        """Whether it has begun a trace."""
        return self._writer is not None

    @property
    def tokens_capped(self) -> bool:
        return self._writer is not None and self._writer.tokens_capped

    def number(self, kind: str) -> int:
        return next(self._numbers[kind])

    def notes(self, kind: Callable[[], Notes]) -> Notes:
        """What one module remembers for the length of this recording. It is made when first asked for."""
        if kind not in self._notes:
            self._notes[kind] = kind()
        return self._notes[kind]

    def take_notes(self, kind: Callable[[], Notes]) -> Notes | None:
        """Whoever asks for them next begins afresh."""
        return self._notes.pop(kind, None)

    def is_new(self, *what: Hashable) -> bool:
        """True only the first time."""
        self.counts[what] += 1
        return self.counts[what] == 1

    def put(self, item: Output | Job, size: int = 0) -> None:
        if not self.is_worker:
            (self._writer or self._open()).put(item, size)

    def write_now(self, seconds: float) -> None:
        if self._writer is not None:
            self._writer.write_now(seconds)

    def event(self, event: Event) -> None:
        self.put(event_row(event))

    def event_when_open(self, event: Event) -> None:
        """For a fact that is no reason to begin a trace, as in a process that only launches the ranks."""
        if self._writer is None:
            self._early.append(event)
        else:
            self.event(event)

    def gap(self, where: str, cause: str) -> None:
        self.counts["gaps"] += 1
        if self.counts["gaps"] <= MOST_GAPS:
            self.event(Gap(where, cause))

    def identify(self) -> None:
        """Write who this process is, if that has changed. A rank is often known only after the first event."""
        identity = self._describe_process()
        if identity != self._identity:
            self._identity = identity
            self.event(identity)

    def note_group(self) -> None:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.group_rank = (distributed.get_rank(), distributed.get_world_size())
            self.identify()

    def close(self) -> None:
        if self._writer is not None:
            self.identify()
            self._writer.close()
        # Snapshots are let go now, and not by a later garbage collection that may run in a forked worker.
        self.latest = self.consumed = self.learning = None
        self.origins.clear()
        self._notes.clear()

    def _open(self) -> Writer:
        with self.lock:
            if self._writer is None:
                rank = self._describe_process().rank
                name = "process" if rank is None else f"rank-{rank}"
                folder = os.path.join(self.settings.folder, f"{name}-{unique_name()}")
                store = Store(folder, self.settings.max_size, self.settings.token_cap)
                self._writer = Writer(store, self._note_stall, lambda: self.step)
                self.identify()
                while self._early:
                    self.event(self._early.popleft())
        return self._writer

    def _describe_process(self) -> ProcessInfo:
        multiprocessing = sys.modules.get("multiprocessing")
        child = self.forked or bool(multiprocessing and multiprocessing.parent_process())
        # Children inherit RANK, so only joining a group makes one of them a rank.
        stated = self.group_rank or (None if child else launchers.rank())
        task = None if stated or child else launchers.task()
        rank, world = stated or task or (None, 1)
        loaded = [name for name in stacks.known.packages + stacks.known.versions if sys.modules.get(name)]
        return ProcessInfo(
            format=FORMAT_VERSION,
            contents=CONTENTS_VERSION,
            losses=True,
            recorder=__version__,
            run=self.settings.run_id or launchers.run_id(),
            run_named=self.settings.run_id is not None,
            master=launchers.master(),
            launch=self.settings.launch,
            restart=launchers.restart(),
            started=self.started,
            rank=rank,
            world=world,
            in_group=self.group_rank is not None,
            child=child,
            by_scheduler=task is not None,
            layout=self.settings.layout,
            id_field=self.settings.id_field,
            roles=self.settings.roles,
            fields=self.settings.fields,
            missing_hooks=list(guard.missing_hooks),
            versions={name: str(getattr(sys.modules[name], "__version__", "")) for name in sorted(loaded)},
        )

    def _note_stall(self, idle_seconds: float) -> Output | None:
        if idle_seconds < STALL_SECONDS:
            self._next_stall = STALL_SECONDS
        if idle_seconds < self._next_stall:
            return None
        self._next_stall *= 4
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = traceback.walk_stack(frame) if frame else ()
        frames = [describe_frame(*entry) for entry in stack if not is_recorder(entry[0].f_code.co_filename)]
        return event_row(Stall(round(idle_seconds), frames[:MOST_FRAMES][::-1]))

"""A pass is one iteration of a loader. This is the training thread's side of recording its batches."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranktrace.capture import tokenizer_facts
from ranktrace.capture.batches import Captured, tensor_refs
from ranktrace.capture.datasets import LARGEST_READ_VIEW, View
from ranktrace.capture.edits import Visits
from ranktrace.capture.probes import keep_copies
from ranktrace.capture.written import read_written
from ranktrace.encode.deliveries import Delivery
from ranktrace.encode.records import Blocks, Circumstances, Fetched, Resolved, Source, positions_of
from ranktrace.format.arrow import build
from ranktrace.format.events import Edited, Mixture, PassBegan, PassEnded, Raised, RandomStates
from ranktrace.runtime import guard
from ranktrace.runtime.recording import BatchRef, PassUse, Recording
from ranktrace.tensors.containers import flatten
from ranktrace.tensors.contents import parts_of
from ranktrace.tensors.snapshot import take

BLOCK_TOKENS = 2**19  # tokens that are too many to copy go to the writer so many at a time
DETAILED_FAILURES = 20  # later failures of a fetch keep only their innermost frames
STORED_VIEW_ROWS = 2 * LARGEST_READ_VIEW  # in all
LARGEST_REPEATED_VIEW = 100_000  # on ranks other than the first


@dataclass
class LoaderFacts:
    site: str
    number: int
    length: int | None = None  # known only if the job asks: a sampler's __len__ may shuffle
    files: tuple[str, ...] = ()  # of the code that makes its batches
    visits: Visits = dataclasses.field(default_factory=Visits)


def _unresolved(positions: np.ndarray) -> Resolved:
    return np.zeros(len(positions), np.int32), np.full(len(positions), -1)


class Pass(PassUse):
    """A source of batches: `deliver` each, and then `end`. `about` may be changed until the first.

    It holds no reference to its loader, so that workers shut down when they otherwise would.
    """

    # `preflight` sets these.
    on_begin: Callable[["Pass"], None] | None = None
    on_end: Callable[["Pass"], None] | None = None

    def __init__(self, recording: Recording, loader: LoaderFacts, view: View, source: str, stream: bool) -> None:
        self.recording, self.loader, self.view = recording, loader, view
        # Its id is -1 until the job first asks for a batch.
        self.about = PassBegan(-1, loader.number, loader.site, view.length, view.roots, source, stream)
        # The job may have let go of borrowed indices before the writer comes to them.
        self._source = Source(recording, self.about, loader.files, _unresolved if view.is_borrowed else view.resolve)
        self.batches = 0
        self.weights: list[float] = []  # stated for its sources
        self.iterator: Callable[[], Any] = lambda: None  # a weak reference to what gives the job its batches
        self._ended_at = -1

    @property
    def has_ended(self) -> bool:
        return self._ended_at == self.batches

    @property
    def id(self) -> int:
        return self.about.id

    def begin(self) -> None:
        if self.about.id < 0:
            with self.recording.lock:  # several threads may drain one loader
                if self.about.id < 0:
                    self._announce()

    def _announce(self) -> None:
        recording, about = self.recording, self.about
        recording.largest_dataset = max(recording.largest_dataset, *(root.length or 0 for root in self.view.roots))
        recording.identify()
        read_written(recording)
        about.id, about.step = recording.number("pass"), recording.step
        about.phase = recording.library_phase() if recording.library_phase else None
        about.tokenizer, about.view = tokenizer_facts.record(recording), self._record_view()
        recording.event(about)
        if self.weights:
            recording.event(Mixture(about.id, self.weights))
        if Pass.on_begin:
            Pass.on_begin(self)

    def _put_blocks(self, whole: Delivery, uncopied: dict[str, Any]) -> None:
        """The writer's queue is bounded, so this takes the same memory for a batch of any size."""
        tokens = parts_of([(path, own.dtype, own.shape[1:]) for path, own in whole.fields.items()]).tokens
        shapes = [whole.fields[path].shape for path in uncopied]
        if tokens is None or whole.on_device or whole.fields[tokens].shape not in shapes:
            return
        (rows, width), whole.blocks = whole.fields[tokens].shape[:2], Blocks()
        values = {path: own.array() for path, own in whole.fields.items() if own.has_array} | uncopied
        values = {path: value for path, value in values.items() if value.shape[:1] == (rows,)}
        step, count = max(1, BLOCK_TOKENS // width), whole.fetched.count if whole.fetched else None
        for first in range(0, rows, step):
            fields = whole.fields | {path: take(value[first : first + step]) for path, value in values.items()}
            size = sum(fields[path].size for path in values)
            samples = len(values[tokens][first : first + step]) if count in (None, rows) else 0
            block = dataclasses.replace(whole, fields=fields, size=size, indices=None, first_row=first)
            block.fetched, block.real = Fetched(count=samples), {}
            self.recording.put(block, size)

    def deliver(self, captured: Captured, batch: Any = None, asked: float | None = None) -> None:
        """Record a batch. Give `batch` if the job gets a copy of what was captured, on another device perhaps."""
        self.begin()
        recording, number = self.recording, self._count_batch()
        circumstances = Circumstances(self.trains, recording.ignore_index, recording.encoder_decoder)
        held = captured.containers, captured.fields, captured.size, captured.indices, captured.fetched
        delivery = Delivery(self._source, circumstances, number, time.time(), recording.step, *held, captured.on_device)
        delivery.asked = asked or delivery.time
        if (self.view.is_borrowed or self.view.wrapped) and (positions := positions_of(captured.indices)) is not None:
            delivery.resolved = self._resolve(positions, captured.fetched)
        if captured.uncopied:
            self._put_blocks(delivery, captured.uncopied)
        recording.put(delivery, delivery.size)
        recording.delivered_rows += captured.rows
        samples = (captured.fetched and captured.fetched.count) or captured.rows
        reference = BatchRef(self, self.about.id, number, captured.containers, tuple(captured.fields), samples)
        keep_copies(recording, reference, captured.fields)
        recording.latest, recording.batch_since_step = reference, True
        for tensor in (captured.tensors if batch is None else tensor_refs(flatten(batch)[1])).values():
            recording.origins.set(tensor(), reference)
        self.note_fetch(captured.fetched)
        self._note_edits(captured, number)
        self._end_at_length()

    def _resolve(self, positions: np.ndarray, fetched: Fetched | None) -> Resolved:
        """Where a wrapper was seen to read a row of the dataset inside it, the sample is that row."""
        parts, samples = self.view.resolve(positions)
        if self.view.wrapped is None or fetched is None or len(fetched.lookups) != len(positions):
            return parts, samples
        first, last = np.array(fetched.lookups).T
        (inner_parts, inner), others = self.view.wrapped.resolve(first), self.view.wrapped.resolve(last)[1]
        fetched.others = np.where(others == inner, -1, others).tolist()
        return np.where(inner < 0, parts, inner_parts + 1), np.where(inner < 0, samples, inner)

    def _note_edits(self, captured: Captured, number: int) -> None:
        if captured.fetched is not None and captured.fetched.edited:
            self.recording.event(Edited(self.id, number, *captured.fetched.edited))
        indices, visits = captured.indices, self.loader.visits
        key = number if indices is None or not len(indices) else (len(indices), min(indices))
        if self.about.source != "loader" or not visits.watches(key):
            return
        if (path := visits.edited(key, {path: tensor() for path, tensor in captured.tensors.items()})) is not None:
            self.recording.event(Edited(self.id, number, None, path))

    def fail(self, indices: Any, fetched: Fetched | None) -> None:
        """The loader raised instead of delivering. The job may catch that and go on."""
        self.begin()
        self.recording.counts["fetch failures"] += 1
        failure = fetched.failure if fetched and fetched.failure else Raised("fetch", 0, (-1, -1))
        if self.recording.counts["fetch failures"] > DETAILED_FAILURES:
            failure.frames = [dataclasses.replace(frame, locals={}) for frame in failure.frames[-2:]]
        if (positions := positions_of(indices)) is not None:
            self._name_samples(failure, positions, fetched)
        failure.step, failure.place = self.recording.step, (self.id, self._count_batch())
        failure.worker = fetched.worker if fetched else -1
        self.recording.event(failure)
        self._end_at_length()

    def _name_samples(self, failure: Raised, positions: np.ndarray, fetched: Fetched | None) -> None:
        """As a delivery would name them. Where a wrapper raised, the rows of the samples after that one are unknown."""
        if self.view.wrapped is not None and fetched is not None and fetched.failed_lookup is not None:
            fetched.lookups.append((fetched.failed_lookup, fetched.failed_lookup))
            parts, samples = self._resolve(positions[: len(fetched.lookups)], fetched)
            failure.index = int(samples[-1])
        else:
            parts, samples = self._resolve(positions, fetched)
        failure.parts, failure.samples = parts.tolist(), samples.tolist()

    def note_fetch(self, fetched: Fetched | None) -> None:
        if fetched is not None and fetched.random:
            self.recording.event(RandomStates(self.id, fetched.worker, fetched.random))
        if fetched is not None and fetched.fault:
            self.recording.gap(*fetched.fault)
            guard.warn_once("{} failed with {} in a loader worker".format(*fetched.fault))

    def end(self) -> None:
        self.begin()
        if not self.has_ended:
            self._ended_at = self.batches
            self.recording.event(PassEnded(self.id, self.batches))
            if Pass.on_end:
                Pass.on_end(self)

    def _count_batch(self) -> int:
        number, self.batches = self.batches, self.batches + 1
        return number

    def _end_at_length(self) -> None:
        # Lightning never reads past a loader's length.
        if self.batches + self.about.skipped == self.loader.length:
            self.end()

    def _record_view(self) -> int | None:
        view, recording = self.view, self.recording
        if view.is_whole:
            return None
        number, length = view.number(), view.length or 0
        if recording.is_new("view", number):
            largest = LARGEST_READ_VIEW if recording.is_first_rank else LARGEST_REPEATED_VIEW
            if length <= min(largest, STORED_VIEW_ROWS - recording.counts["view rows"]):
                recording.counts["view rows"] += length
                for parts, samples in view.blocks():
                    batch = build("views", len(samples), {"view": number, "part": parts, "sample": samples})
                    recording.put(("views", batch), batch.nbytes)
        return number

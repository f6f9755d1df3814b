"""A pass is one iteration of a loader. This is the training thread's side of recording its batches."""

from __future__ import annotations

import time
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ranktrace.capture import tokenizer_facts
from ranktrace.capture.batch_access import Outline, outline_of
from ranktrace.capture.datasets import LARGEST_READ_VIEW, View
from ranktrace.capture.probes import is_probed, keep_for_probes
from ranktrace.encode.deliveries import Delivery
from ranktrace.format.arrow import build
from ranktrace.runtime import state
from ranktrace.tensors.containers import flatten
from ranktrace.tensors.snapshot import MOST_ROWS, Snapshot, take

if TYPE_CHECKING:
    from ranktrace.capture.fetching import Fetched
    from ranktrace.runtime.recording import Recording

REMEMBERED_TENSORS = 512
FIELD_BYTES = 256  # a guess at the Python objects of one snapshot
ROW_BYTES = 128  # and at the indices, digests and table rows of one sample
SMALL_BYTES = 2**16  # a field is always copied if it takes no more
BATCH_BYTES = 32 * 2**20  # of one batch that are copied; its other fields are digested at once
STORED_VIEW_ROWS = 2 * LARGEST_READ_VIEW  # in all
LARGEST_REPEATED_VIEW = 100_000  # on ranks other than the first


@dataclass
class LoaderFacts:
    site: str
    number: int
    length: int | None = None  # known only if the job asks: a sampler's __len__ may shuffle
    files: tuple[str, ...] = ()  # of the code that makes its batches


class BatchRef:
    """What later hooks need to know of a delivered batch."""

    __slots__ = ("batch", "calls", "containers", "integers", "owner", "paths", "pass_id", "probes")

    def __init__(self, owner: Pass, batch: int, containers: dict[str, str], fields: dict[str, Snapshot]) -> None:
        self.owner, self.pass_id, self.batch = owner, owner.id, batch
        self.containers, self.paths = containers, tuple(fields)
        self.integers: dict[str, Snapshot] | None = None  # copies of those fields, while the batch may be probed
        self.calls = self.probes = 0

    @property
    def outline(self) -> Outline:
        return outline_of(self.containers, self.paths)


class Pass:
    """Holds no reference to its loader, so that workers shut down when they otherwise would."""

    def __init__(self, recording: Recording, loader: LoaderFacts, view: View, description: dict[str, Any]) -> None:
        self.recording, self.loader, self.view, self.description = recording, loader, view, description
        self.id = -1  # until the job first asks for a batch
        self.batches = 0
        self.trains = False  # an optimizer has stepped on one of its batches
        self._ended_at = -1

    def begin(self) -> None:
        if self.id < 0:
            with self.recording.lock:  # several threads may drain one loader
                if self.id < 0:
                    self._announce()

    def _announce(self) -> None:
        recording = self.recording
        self.id = recording.number("pass")
        recording.largest_dataset = max(recording.largest_dataset, *(root.length or 0 for root in self.view.roots))
        recording.identify()
        recording.event(
            "pass",
            id=self.id,
            loader=self.loader.number,
            site=self.loader.site,
            step=recording.step,
            phase=recording.library_phase() if recording.library_phase else None,
            tokenizer=tokenizer_facts.record(recording),
            length=self.view.length,
            roots=[root.describe() for root in self.view.roots],
            view=self._record_view(),
            **self.description,
        )

    def deliver(self, captured: Captured, batch: Any = None) -> None:
        """Record a batch. Give `batch` if the job gets a copy of what was captured, on another device perhaps."""
        self.begin()
        recording = self.recording
        number = self._count_batch()
        delivery = Delivery(self, number, time.time(), recording.step, captured)
        if self.view.is_borrowed:
            delivery.resolve()  # the job may have let go of its indices before the writer comes to them
        recording.put(delivery, delivery.size)
        recording.delivered_rows += captured.rows
        reference = recording.latest = BatchRef(self, number, captured.containers, captured.fields)
        if is_probed(number):
            keep_for_probes(recording, reference, captured.fields)
        recording.batch_since_step = True
        delivered = recording.delivered
        for tensor in captured.tensors if batch is None else _tensor_refs(flatten(batch)[1]):
            key = id(tensor())
            delivered.pop(key, None)
            delivered[key] = (tensor, reference)
        # Another thread may be delivering too, hence the copy.
        entries = delivered.copy()
        for age, (key, (tensor, _)) in enumerate(reversed(entries.items())):
            if age >= REMEMBERED_TENSORS or tensor() is None:
                delivered.pop(key, None)
        self.note_fetch(captured.fetched)
        self._end_at_length()

    def fail(self, indices: Any, fetched: Fetched | None) -> None:
        """The loader raised instead of delivering. The job may catch that and go on."""
        self.begin()
        self.recording.counts["fetch failures"] += 1
        failure = fetched.failure if fetched else None
        if failure and self.recording.counts["fetch failures"] > 20:
            failure = failure | {"frames": [frame | {"locals": {}} for frame in failure["frames"][-2:]]}
        positions = Delivery.positions_of(indices)
        samples = [] if positions is None else self.view.resolve(positions)[1].tolist()
        self.recording.event(
            "failure",
            how="fetch",
            step=self.recording.step,
            place=(self.id, self._count_batch()),
            samples=samples,
            worker=fetched.worker if fetched else -1,
            **(failure or {}),
        )
        self._end_at_length()

    def note_fetch(self, fetched: Fetched | None) -> None:
        if fetched is not None and fetched.random:
            self.recording.event("random", pass_id=self.id, worker=fetched.worker, generators=fetched.random)
        if fetched is not None and fetched.fault:
            self.recording.gap(*fetched.fault)
            state.warn_once("{} failed with {} in a loader worker".format(*fetched.fault))

    def end(self) -> None:
        self.begin()
        if self._ended_at != self.batches:
            self._ended_at = self.batches
            self.recording.event("pass-end", id=self.id, batches=self.batches)

    def _count_batch(self) -> int:
        number, self.batches = self.batches, self.batches + 1
        return number

    def _end_at_length(self) -> None:
        # Lightning never reads past a loader's length.
        if self.batches + self.description.get("skipped", 0) == self.loader.length:
            self.end()

    def _record_view(self) -> int | None:
        view, recording = self.view, self.recording
        if view.is_whole:
            return None
        number, length = view.number(), view.length or 0
        if ("view", number) not in recording.seen:
            recording.seen["view", number] = True
            largest = LARGEST_READ_VIEW if recording.is_first_rank else LARGEST_REPEATED_VIEW
            if length <= min(largest, STORED_VIEW_ROWS - recording.counts["view rows"]):
                recording.counts["view rows"] += length
                for parts, samples in view.blocks():
                    batch = build("views", len(samples), {"view": number, "part": parts, "sample": samples})
                    recording.put(("views", batch), batch.nbytes)
        return number


def _tensor_refs(fields: dict[str, Any]) -> list[Any]:
    return [weakref.ref(value) for value in fields.values() if isinstance(value, torch.Tensor)]


class Captured:
    """A snapshot of a batch, with what is known of its samples."""

    __slots__ = ("containers", "fetched", "fields", "indices", "on_device", "rows", "size", "tensors")

    def __init__(self, batch: Any, indices: Any = None, fetched: Fetched | None = None) -> None:
        # A batch sampler may reuse its list, and indices of any other kind are the job's own objects.
        is_usual = type(indices) is list and indices and type(indices[0]) is int
        self.indices = list(indices) if is_usual else Delivery.positions_of(indices)
        self.fetched = fetched
        self.containers, values = flatten(batch, fetched.count if fetched and fetched.contents else None)
        self.fields: dict[str, Snapshot] = {}
        self.size, self.on_device = 0, False
        self.rows = 1  # at least as many as it has samples
        for path, value in values.items():
            snapshot = self.fields[path] = take(value, max(BATCH_BYTES - self.size, SMALL_BYTES))
            self.size += snapshot.size + FIELD_BYTES
            self.on_device |= not snapshot.ready()
            if snapshot.shape and snapshot.shape[0] > self.rows:
                self.rows = snapshot.shape[0]
        self.size += self.rows * ROW_BYTES if self.rows <= MOST_ROWS else 0
        self.tensors = _tensor_refs(values)

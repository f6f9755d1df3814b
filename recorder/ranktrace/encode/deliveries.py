"""The writer thread's side of recording batches: each is sorted by its structure, and many are encoded at once."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ranktrace.encode.code_keys import keys_in_code
from ranktrace.encode.fields import Stream, find_class_label, find_streams
from ranktrace.encode.samples import encode_group
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import HostCopy, Snapshot

if TYPE_CHECKING:
    from ranktrace.capture.passes import Captured, Pass

UNKNOWN_ROW, REMOVED = -1, -2
MOST_STRUCTURES = 1024  # remembered; a batch whose keys are data has a new one every time


class Structure:
    """What all batches with the same containers, fields and types have in common."""

    def __init__(self, number: int, streams: list[Stream], class_label: str | None) -> None:
        self.number, self.streams, self.class_label = number, streams, class_label
        self.undecided = any(stream.undecided for stream in streams)


def encode_deliveries(deliveries: list[Delivery]) -> Iterator[Output]:
    groups: dict[tuple[Pass, Structure, tuple[bool, ...]], list[Delivery]] = defaultdict(list)
    # Most batches have the same form as an earlier one, and nothing needs working out again.
    known: dict[Any, tuple[Delivery, list[Delivery]]] = {}
    for delivery in deliveries:
        delivery.settle()
        fields = delivery.fields
        described = [(path, value.dtype, value.shape, type(value), value.has_array) for path, value in fields.items()]
        form = (delivery.owner, delivery.samples, *delivery.containers.items(), *described)
        if form in known:
            alike, group = known[form]
            delivery.rows, delivery.samples = alike.rows, alike.samples
        else:
            structure = yield from _structure_of(delivery)
            delivery.count_rows(structure.streams)
            aligned = tuple(value.has_content and value.shape[:1] == (delivery.rows,) for value in fields.values())
            group = groups[delivery.owner, structure, aligned]
            if not structure.undecided:
                known[form] = (delivery, group)
        group.append(delivery)
    for (owner, structure, aligned), group in groups.items():
        paths = [path for path, has_rows in zip(group[0].fields, aligned) if has_rows]
        yield from encode_group(owner, structure, paths, group)


class Delivery:
    encoder = staticmethod(encode_deliveries)

    def __init__(self, owner: Pass, batch: int, time: float, step: int, captured: Captured) -> None:
        self.owner, self.batch, self.time, self.step = owner, batch, time, step
        self.containers, self.fields = captured.containers, captured.fields
        self.indices, self.fetched = captured.indices, captured.fetched
        self.size, self.on_device = captured.size, captured.on_device
        self.positions: np.ndarray | None = None
        self.resolved: tuple[np.ndarray, np.ndarray] | None = None  # parts and root indices, if they could not wait
        self.rows = self.samples = -1

    def ready(self) -> bool:
        return not self.on_device or all(value.ready() for value in self.fields.values())

    @staticmethod
    def positions_of(indices: Any) -> np.ndarray | None:
        """The integers that a sampler drew; None for a stream, or for keys of another kind."""
        if indices is None or getattr(indices, "is_cuda", False):
            return None
        items = indices.tolist() if hasattr(indices, "tolist") else indices
        items = items if isinstance(items, (list, range)) else [items]
        if items and getattr(items[0], "is_cuda", False):
            return None
        try:
            positions = np.array(items, np.int64) if not items or type(items[0]) not in (str, float) else None
        except (TypeError, ValueError, OverflowError):
            return None
        return positions if positions is not None and positions.ndim == 1 else None

    def resolve(self) -> None:
        if (positions := self.positions_of(self.indices)) is not None:
            self.resolved = self.owner.view.resolve(positions)

    def settle(self) -> None:
        """Count the samples, and turn tokens of other layouts into rows."""
        self.positions = self.positions_of(self.indices)
        if self.fetched is not None and self.fetched.count is not None:
            self.samples = self.fetched.count
        elif self.positions is not None:
            self.samples = len(self.positions)
        self.shapes = _shapes_text(tuple([value.shape for value in self.fields.values()]))
        if squeezed := self._squeezed():
            self.fields = self.fields | squeezed
        if flipped := self._time_major():
            self.fields = self.fields | {path: _rearranged(self.fields[path], np.transpose) for path in flipped}

    def _squeezed(self) -> dict[str, Snapshot]:
        """A tokenizer that is asked for tensors gives each sample a batch dimension, which the step then drops."""
        nested = {path: value for path, value in self.fields.items() if len(value.shape) == 3 and value.shape[1] == 1}
        shapes = {value.shape for value in nested.values() if value.dtype in ("int64", "int32")}
        return {
            path: _rearranged(value, lambda array: array[:, 0])
            for path, value in nested.items()
            if value.has_array and value.shape in shapes
        }

    def _time_major(self) -> list[str]:
        fetched, samples = self.fetched, self.samples
        if samples < 2 or not fetched or not fetched.contents:
            return []
        if not fetched.time_major and (fetched.places or fetched.in_order):
            return []
        ambiguous = () if fetched.time_major else (1, samples, 2 * samples)
        return [
            path
            for path, value in self.fields.items()
            if value.has_array and value.shape[1:] == (samples,) and value.shape[0] not in ambiguous
        ]

    def count_rows(self, streams: list[Stream]) -> None:
        if streams:
            self.rows = self.fields[streams[0].tokens].shape[0]
        else:
            sizes = Counter(value.shape[0] for value in self.fields.values() if value.shape)
            nothing = all(value.dtype == "NoneType" for value in self.fields.values())
            self.rows = (
                self.samples if self.samples in sizes else next(iter(sizes), 0 if nothing else max(self.samples, 1))
            )
        if self.samples < 0:
            # An unbatched stream yields whole batches, or else single samples.
            batched = (
                any(len(value.shape) > 1 for value in self.fields.values()) or self.owner.description["batch_size"]
            )
            self.samples = self.rows if batched else 1

    def sample_rows(self) -> list[int] | range:
        """The row that holds each sample."""
        fetched = self.fetched
        if fetched is not None and fetched.places:
            return [place.row if place else REMOVED for place in fetched.places]
        if self.rows == self.samples or fetched is not None and fetched.paired:
            return range(self.samples)
        return [UNKNOWN_ROW if self.rows else REMOVED] * self.samples


@functools.lru_cache(256)
def _shapes_text(shapes: tuple[tuple[int, ...], ...]) -> str:
    return json.dumps(shapes, separators=(",", ":"))


def _rearranged(value: Snapshot, how: Callable[[np.ndarray], np.ndarray]) -> Snapshot:
    array = how(value.array())
    return HostCopy(array.shape, value.dtype, array.tobytes(), array.dtype)


def _structure_of(delivery: Delivery) -> Any:
    """Yields the event of a structure that is new, and returns the structure."""
    recording, fields = delivery.owner.recording, delivery.fields
    described = tuple((path, value.dtype, len(value.shape)) for path, value in fields.items())
    # Which fields share a shape decides their roles.
    shapes = [value.shape for value in fields.values()]
    alike = tuple((shapes.index(value.shape), value.has_array) for value in fields.values())
    key = (
        delivery.owner.loader.number,
        tuple(delivery.containers.items()),
        described,
        alike,
        recording.encoder_decoder,
    )
    known = recording.structures.get(key)
    if known is not None and not known.undecided:
        return known
    streams = find_streams(fields, recording.encoder_decoder)
    if known is None or streams != known.streams:
        if len(recording.structures) >= MOST_STRUCTURES:
            recording.structures.clear()
        known = recording.structures[key] = Structure(recording.number("structure"), streams, find_class_label(fields))
        yield event_row(
            "structure",
            {
                "id": known.number,
                "containers": delivery.containers,
                "fields": described,
                "streams": [{"tokens": stream.tokens, "side": stream.side, **stream.fields} for stream in streams],
                "class_label": known.class_label,
                "in_code": keys_in_code([*delivery.containers, *fields], delivery.owner.loader.files),
            },
        )
    return known

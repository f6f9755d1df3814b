"""The writer thread's side of recording batches: many snapshots at a time become rows of the trace's tables."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ranktrace.arrow_files import build, offsets_of
from ranktrace.digest import combine, digest_rows, digest_texts
from ranktrace.schema import DECODER
from ranktrace.sequences import encode_sequences
from ranktrace.snapshot import HostCopy, Snapshot, Texts
from ranktrace.token_fields import Stream, find_class_label, find_streams
from ranktrace.writer import Output, event_row

if TYPE_CHECKING:
    from ranktrace.passes import Captured, Pass

UNKNOWN_ROW, REMOVED = -1, -2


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
        yield from _encode_group(owner, structure, paths, group)


class Delivery:
    encoder = staticmethod(encode_deliveries)

    def __init__(self, owner: Pass, batch: int, time: float, step: int, captured: Captured) -> None:
        self.owner, self.batch, self.time, self.step = owner, batch, time, step
        self.containers, self.fields = captured.containers, captured.fields
        self.indices, self.fetched = captured.indices, captured.fetched
        self.size, self.on_device = captured.size, captured.on_device
        self.positions: np.ndarray | None = None
        self.rows = self.samples = -1

    def ready(self) -> bool:
        return not self.on_device or all(value.ready() for value in self.fields.values())

    @staticmethod
    def positions_of(indices: Any) -> np.ndarray | None:
        """The integers that a sampler drew; None for a stream, or for keys of another kind."""
        if getattr(indices, "is_cuda", False):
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

    def settle(self) -> None:
        """Count the samples, and turn time-major tokens into rows."""
        self.positions = self.positions_of(self.indices)
        if self.fetched is not None and self.fetched.count is not None:
            self.samples = self.fetched.count
        elif self.positions is not None:
            self.samples = len(self.positions)
        self.shapes = _shapes_text(tuple([value.shape for value in self.fields.values()]))
        if (
            self.samples > 1
            and self.fetched
            and self.fetched.contents
            and not (self.fetched.places or self.fetched.in_order)
        ):
            flipped = [
                path
                for path, value in self.fields.items()
                if value.has_array
                and len(value.shape) == 2
                and value.shape[1] == self.samples
                and value.shape[0] not in (1, self.samples, 2 * self.samples)
            ]
            self.fields = self.fields | {path: _transposed(self.fields[path]) for path in flipped}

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


def _transposed(value: Snapshot) -> Snapshot:
    array = value.array().T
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
    known = recording.seen.get(key)
    if known is not None and not known.undecided:
        return known
    streams = find_streams(fields, recording.encoder_decoder)
    if known is None or streams != known.streams:
        known = recording.seen[key] = Structure(recording.number("structure"), streams, find_class_label(fields))
        yield event_row(
            "structure",
            {
                "id": known.number,
                "containers": delivery.containers,
                "fields": described,
                "streams": [{"tokens": stream.tokens, "side": stream.side, **stream.fields} for stream in streams],
                "class_label": known.class_label,
            },
        )
    return known


def _field_digests(values: list[Snapshot]) -> np.ndarray:
    if all(value.has_array and value.shape[1:] == values[0].shape[1:] for value in values):
        return digest_rows(np.concatenate([value.array() for value in values]))
    return np.concatenate([value.digests() for value in values])


def _encode_group(owner: Pass, structure: Structure, paths: list[str], group: list[Delivery]) -> Iterator[Output]:
    recording, first = owner.recording, group[0]
    row_offsets = offsets_of([delivery.rows for delivery in group])
    rows = int(row_offsets[-1])

    capped = recording.tokens_capped
    if capped and not recording.seen.get("token-cap"):
        recording.seen["token-cap"] = True
        yield event_row("token-cap", {"bytes": recording.settings.token_cap})
    token_digests, covered = [], set()
    for stream in structure.streams:
        columns = encode_sequences(group, stream, recording.ignore_index, not capped)
        yield "sequences", build("sequences", len(columns["row"]), columns | {"pass_id": owner.id})
        if len(columns["row"]) == rows:
            token_digests.append(columns["digest"])
            covered |= {stream.tokens, *stream.fields.values()} if stream.side != DECODER else {stream.tokens}

    # Results are traced back to single fields, but never to those of training batches.
    # Other fields as wide as the tokens, such as token types, depend on the padding, so they are no part of a sample.
    padded_width = first.fields[structure.streams[0].tokens].shape if structure.streams else None
    own = sorted(path for path in paths if path not in covered and first.fields[path].shape != padded_width)
    wanted = own if owner.trains else paths
    digests = {path: _field_digests([delivery.fields[path] for delivery in group]) for path in wanted}
    if not owner.trains:
        for path, column in digests.items():
            for delivery, start, end in zip(group, row_offsets, row_offsets[1:]):
                yield "values", ("field", owner.id, delivery.batch, -1, path, column[start:end])

    arrays = token_digests + [digests[path] for path in own if len(first.fields[path].shape) > 1]
    texts = [digests[path] for path in own if first.fields[path].dtype in ("str", "list")]
    scalars = [
        digests[path]
        for path in own
        if len(first.fields[path].shape) == 1 and first.fields[path].dtype not in ("str", "list")
    ]
    content, tag = (arrays, scalars + texts) if arrays else (texts, scalars) if texts else (scalars, [])
    # A field that could not be read may be all that tells two samples apart.
    unreadable = any(not value.has_content and value.shape for value in first.fields.values())
    yield from _encode_samples(
        owner, structure, group, combine([] if unreadable else content, rows), combine(tag, rows)
    )


def _encode_samples(
    owner: Pass, structure: Structure, group: list[Delivery], row_content: np.ndarray, row_tag: np.ndarray
) -> Iterator[Output]:
    counts = [delivery.samples for delivery in group]
    offsets, row_offsets = offsets_of(counts), offsets_of([delivery.rows for delivery in group])
    total = int(offsets[-1])
    row = np.array([row for delivery in group for row in delivery.sample_rows()], np.int64)
    flat_row = np.where(row >= 0, row + np.repeat(row_offsets[:-1], counts), -1)

    def of_rows(values: np.ndarray) -> np.ndarray:
        return np.append(values, values.dtype.type(0))[flat_row]

    content, tag = of_rows(row_content), of_rows(row_tag)
    position = np.full(total, -1)
    roles: list[str | None] = [None] * total
    ids: list[str | None] = [None] * total
    id_field = owner.recording.settings.id_field
    for delivery, start, end, first_row in zip(group, offsets.tolist(), offsets[1:].tolist(), row_offsets.tolist()):
        fetched = delivery.fetched
        if delivery.positions is not None and len(delivery.positions) == delivery.samples:
            position[start:end] = delivery.positions
        # A dispatcher's other ranks see only rows, so its source must be known by its rows too.
        if fetched and fetched.contents and (not owner.description.get("feeds") or delivery.rows != delivery.samples):
            content[start:end], tag[start:end] = fetched.contents, fetched.tags
        elif delivery.samples == 1 and delivery.rows > 1:
            own = row_content[first_row : first_row + delivery.rows]
            content[start] = digest_rows(own[None])[0] if own.any() else 0
        if fetched and fetched.roles:
            roles[start:end] = fetched.roles
        if fetched and fetched.ids:
            ids[start:end] = fetched.ids
        elif (value := delivery.fields.get(id_field or "")) and id_field and value.shape == (delivery.samples,):
            ids[start:end] = value.texts if isinstance(value, Texts) else map(str, value.array().tolist())
    if any(ids):
        tag = digest_texts(text or "" for text in ids)

    label = None
    if structure.class_label and all(
        delivery.fields[structure.class_label].shape == (delivery.rows,) for delivery in group
    ):
        label = of_rows(np.concatenate([delivery.fields[structure.class_label].array() for delivery in group]))
    part, sample = owner.view.resolve(position)
    yield (
        "samples",
        build(
            "samples",
            total,
            {
                "pass_id": owner.id,
                "batch": np.repeat([delivery.batch for delivery in group], counts),
                "slot": np.arange(total) - np.repeat(offsets[:-1], counts),
                "row": row,
                "position": position,
                "part": part,
                "sample": sample,
                "content": content,
                "tag": tag,
                "label": label,
                "roles": roles if any(roles) else None,
                "id": ids if any(ids) else None,
            },
        ),
    )
    for each in group:
        fetched = each.fetched
        linked = (
            each.samples == 1 or not (fetched and fetched.contents) or fetched.places is not None or fetched.in_order
        )
        worker = fetched.worker if fetched else -1
        yield (
            "batches",
            (
                owner.id,
                each.batch,
                each.time,
                each.step,
                worker,
                structure.number,
                each.shapes,
                each.rows,
                each.samples,
                linked,
            ),
        )

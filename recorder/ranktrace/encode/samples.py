"""Turns batches of one structure into rows of the batches, samples, sequences and values tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ranktrace.encode.sequences import encode_sequences
from ranktrace.format.arrow import build, offsets_of
from ranktrace.format.digest import combine, digest_rows, digest_texts
from ranktrace.format.tables import DECODER
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot, Texts

if TYPE_CHECKING:
    from ranktrace.capture.passes import Pass
    from ranktrace.encode.deliveries import Delivery, Structure


def _field_digests(values: list[Snapshot]) -> np.ndarray:
    if all(value.has_array and value.shape[1:] == values[0].shape[1:] for value in values):
        return digest_rows(np.concatenate([value.array() for value in values]))
    return np.concatenate([value.digests() for value in values])


def encode_group(owner: Pass, structure: Structure, paths: list[str], group: list[Delivery]) -> Iterator[Output]:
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
    row = np.fromiter((row for delivery in group for row in delivery.sample_rows()), np.int64)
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
    part, sample = owner.view.resolve(np.full(total, -1) if owner.view.is_borrowed else position)
    for delivery, start, end in zip(group, offsets, offsets[1:]):
        if delivery.resolved is not None and len(delivery.resolved[0]) == delivery.samples:
            part[start:end], sample[start:end] = delivery.resolved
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

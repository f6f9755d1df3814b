"""Turns batches of one structure into rows of the batches, samples, sequences and values tables."""

import functools
from collections.abc import Generator, Iterator

import numpy as np

from ranktrace.encode.records import Batch, Structure
from ranktrace.encode.sequences import encode_sequences
from ranktrace.format.arrow import build, offsets_of
from ranktrace.format.digest import digest_rows, digest_texts
from ranktrace.runtime.writer import Output
from ranktrace.tensors.contents import Parts, content_and_tag, digest_field, digest_tokens, parts_of
from ranktrace.tensors.field_names import id_fields
from ranktrace.tensors.snapshot import Texts


def _encode_tokens(
    structure: Structure, parts: Parts, group: list[Batch]
) -> Generator[Output, None, np.ndarray | None]:
    """Returns the digests of `parts.tokens`, if encoding has made them on its way."""
    first, digests = group[0], None
    recording = first.source.recording
    for stream in structure.streams:
        columns = encode_sequences(group, stream, keep_tokens=not recording.tokens_capped)
        yield "sequences", build("sequences", len(columns["row"]), columns | {"pass_id": first.source.about.id})
        is_unpadded_alike = first.real[stream.tokens] is None
        if stream.mask is not None:
            is_unpadded_alike = "float" not in first.fields[stream.mask].dtype
        is_alike = is_unpadded_alike and (stream.tokens, stream.mask) == (parts.tokens, parts.mask)
        if is_alike and len(columns["row"]) == sum(batch.rows for batch in group):
            digests = columns["digest"]
    return digests


def _token_digests(parts: Parts, batch: Batch) -> np.ndarray:
    tokens, mask = batch.fields[parts.tokens or ""], batch.fields.get(parts.mask or "")
    if not tokens.has_array or (mask is not None and not mask.has_array):
        return tokens.digests()
    masks = [None] * batch.rows if mask is None else mask.array()
    return np.fromiter(map(digest_tokens, tokens.array(), masks), np.uint64, batch.rows)


def encode_group(structure: Structure, paths: tuple[str, ...], group: list[Batch]) -> Iterator[Output]:
    """`paths` are the fields that have a readable value for each row."""
    first, row_offsets = group[0], offsets_of([batch.rows for batch in group])
    parts = parts_of([(path, first.fields[path].dtype, first.fields[path].shape[1:]) for path in paths])
    if first.blocks is not None and first.first_row is None:  # its blocks have been encoded
        pieces = first.blocks.token_digests.get(parts.tokens or "")
        tokens = np.concatenate(pieces) if pieces else None
    else:
        tokens = yield from _encode_tokens(structure, parts, group)

    @functools.cache
    def field_digests(path: str) -> np.ndarray:
        return digest_field([batch.fields[path] for batch in group])

    def digests(path: str) -> np.ndarray:
        if path != parts.tokens:
            return field_digests(path)
        return np.concatenate([_token_digests(parts, batch) for batch in group]) if tokens is None else tokens

    if first.blocks is not None and first.first_row is not None:
        if parts.tokens:
            first.blocks.token_digests[parts.tokens].append(digests(parts.tokens))
        return
    # Results are traced back to single fields, but never to those of training batches.
    for path in () if first.circumstances.trains else paths:
        for batch, start, end in zip(group, row_offsets, row_offsets[1:]):
            yield "values", ("field", first.source.about.id, batch.number, -1, path, field_digests(path)[start:end])
    content, tag = content_and_tag(parts, digests, int(row_offsets[-1]))
    # A field that could not be read may be all that tells two samples apart.
    if any(not value.has_content and value.shape for value in first.fields.values()):
        content = np.zeros_like(content)
    yield _encode_samples(structure, group, content, tag)
    yield from (_batch_row(structure, batch) for batch in group)


def _batch_row(structure: Structure, batch: Batch) -> Output:
    fetched, linked, worker = batch.fetched, True, -1
    if fetched is not None:
        linked = batch.samples == 1 or not fetched.contents or fetched.places is not None or fetched.in_order
        worker = fetched.worker
    place = (batch.source.about.id, batch.number, batch.time, batch.step, worker)
    return "batches", (*place, structure.number, batch.shapes, batch.rows, batch.samples, linked, batch.asked)


def _ids(batch: Batch) -> list[str | None] | None:
    if batch.fetched and batch.fetched.ids:
        return batch.fetched.ids
    names = id_fields(batch.source.recording.settings.id_field, batch.source.about.stream)
    value = next((batch.fields[name] for name in names if name in batch.fields), None)
    if value is None or value.shape != (batch.samples,) or not (value.has_array or isinstance(value, Texts)):
        return None
    return list(value.texts if isinstance(value, Texts) else map(str, value.array().tolist()))


def _encode_samples(structure: Structure, group: list[Batch], row_content: np.ndarray, row_tag: np.ndarray) -> Output:
    source, counts = group[0].source, [batch.samples for batch in group]
    offsets, row_offsets = offsets_of(counts), offsets_of([batch.rows for batch in group])
    total = int(offsets[-1])
    row = np.fromiter((row for batch in group for row in batch.sample_rows()), np.int64)
    flat_row = np.where(row >= 0, row + np.repeat(row_offsets[:-1], counts), -1)

    def of_rows(values: np.ndarray) -> np.ndarray:
        return np.append(values, values.dtype.type(0))[flat_row]

    content, tag, position = of_rows(row_content), of_rows(row_tag), np.full(total, -1)
    roles: list[str | None] = [None] * total
    ids: list[str | None] = [None] * total
    other = None
    for batch, start, end, first_row in zip(group, offsets.tolist(), offsets[1:].tolist(), row_offsets.tolist()):
        fetched = batch.fetched
        if batch.positions is not None and len(batch.positions) == batch.samples:
            position[start:end] = batch.positions
        # A dispatcher's other ranks see only rows, so its source must be known by its rows too.
        if fetched and fetched.contents and (not source.about.feeds or batch.rows != batch.samples):
            content[start:end], tag[start:end] = fetched.contents, fetched.tags
        elif batch.samples == 1 and batch.rows > 1:
            own = row_content[first_row : first_row + batch.rows]
            content[start] = digest_rows(own[None])[0] if own.any() else 0
        if fetched and fetched.roles:
            roles[start:end] = fetched.roles
        if own_ids := _ids(batch):
            ids[start:end] = own_ids
            # An id that nobody named may repeat from shard to shard.
            if source.recording.settings.id_field:
                tag[start:end] = digest_texts(text or "" for text in own_ids)
        if fetched and fetched.others and len(fetched.others) == batch.samples:
            other = np.zeros(total, np.uint64) if other is None else other
            other[start:end] = np.add(fetched.others, 1)

    label, classes = None, structure.class_label
    if classes and all(batch.fields[classes].shape == (batch.rows,) for batch in group):
        label = of_rows(np.concatenate([batch.fields[classes].array() for batch in group]))
    part, sample = source.resolve(position)
    for batch, start, end in zip(group, offsets, offsets[1:]):
        if batch.resolved is not None and len(batch.resolved[0]) == batch.samples:
            part[start:end], sample[start:end] = batch.resolved
    columns = {
        "pass_id": source.about.id,
        "batch": np.repeat([batch.number for batch in group], counts),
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
        "other": other,
    }
    return "samples", build("samples", total, columns)

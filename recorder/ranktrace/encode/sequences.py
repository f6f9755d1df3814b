"""Encodes the token rows of many batches at once. All rows are laid end to end, so no step loops over tokens."""

from dataclasses import replace
from typing import Any

import numpy as np

from ranktrace.encode.records import Batch
from ranktrace.format import tables
from ranktrace.format.arrow import Lists, offsets_of
from ranktrace.format.digest import digest_bytes
from ranktrace.format.events import TokenFields
from ranktrace.tensors.field_names import STACKED_PAIR_MASK

_INT32 = np.iinfo(np.int32)


def _reduce(operation: np.ufunc, values: np.ndarray, offsets: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Reduce each piece of `values`; an empty piece gives 0."""
    filled = offsets[:-1] < offsets[1:]
    result = np.zeros(len(filled), np.int64)
    result[filled] = operation.reduceat(values, offsets[:-1][filled], dtype=dtype)
    return result


def _count(flags: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return _reduce(np.add, flags.view(np.uint8), offsets, np.int32)


def _by_piece(places: np.ndarray, offsets: np.ndarray) -> Lists:
    bounds = np.searchsorted(places, offsets)
    return Lists(bounds, places[: bounds[-1]] - np.repeat(offsets[:-1], np.diff(bounds)))


def _changes(differs: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Flags for each item, from flags for each pair of neighbours; true too at `starts`."""
    flags = np.empty(len(differs) + 2, bool)
    flags[1:-1] = differs
    flags[0] = flags[starts] = True
    return flags[:-1]


def _narrow(values: np.ndarray) -> np.ndarray:
    return np.clip(values, _INT32.min + 1, _INT32.max).astype(np.int32)


def find_padding(batch: Batch, stream: TokenFields) -> tuple[bool, bool]:
    """Notes which positions are real. Batches are encoded together only if they agree on the two facts returned:
    whether anything tells the padding, and whether the mask numbers segments, as 1, 2, 3."""
    tokens, fetched, real, highest = batch.fields[stream.tokens], batch.fetched, None, 0
    if stream.mask is not None:
        mask = batch.fields[stream.mask].array()
        highest = mask.max(initial=0)
        # An additive mask is 0 where tokens are real.
        real = mask == 0 if highest == 0 and (mask.dtype.kind == "f" or mask.any()) else mask != 0
    elif stream.padding_mask is not None:
        real = batch.fields[stream.padding_mask].array() == 0
    elif fetched and fetched.places and fetched.exact and fetched.field == stream.tokens:
        real = np.zeros(tokens.shape, bool)
        for row, start, length in filter(None, fetched.places):
            real[row, start : start + length] = True
        real = None if real.all() else real  # the samples may have come padded
    if real is None and stream.lengths is not None:
        real = np.arange(tokens.shape[1]) < batch.fields[stream.lengths].array()[:, None]
        # The name alone is weak evidence: the padding may be on the left, or the lengths of something else.
        real = real if real.all() or np.ptp(tokens.array()[~real]) == 0 else None
    batch.real[stream.tokens] = real
    return real is not None, highest > 1


class _Pieces:
    """The rows of some batches end to end, cut again wherever a collator joined samples."""

    def __init__(self, deliveries: list[Batch], stream: TokenFields) -> None:
        self._deliveries, self._stream = deliveries, stream
        shapes = np.array([delivery.fields[stream.tokens].shape for delivery in deliveries])
        rows = shapes[:, 0]
        self.batch_offsets = offsets_of(rows * shapes[:, 1])
        self.row_offsets = self.offsets = offsets_of(np.repeat(shapes[:, 1], rows))
        first_rows = offsets_of(rows)
        self.row = np.arange(first_rows[-1]) - np.repeat(first_rows[:-1], rows)
        self.batch = np.repeat([delivery.number for delivery in deliveries], rows)
        self.side = np.full(len(self.row), stream.side)
        self.slot = self.row.copy()
        cuts: list[tuple[int, int, int]] = []
        for delivery, first, count in zip(deliveries, first_rows.tolist(), rows.tolist()):
            self._assign(delivery, first, count, cuts)
        if first_row := deliveries[0].first_row:  # a block of a large batch
            self.row += first_row
            self.slot[self.slot >= 0] += first_row
        if cuts:
            after, at, slots = np.array(sorted(cuts)).T
            self.offsets = np.insert(self.offsets, after + 1, at)
            self.slot = np.insert(self.slot, after + 1, slots)
            self.row, self.batch, self.side = (
                np.insert(v, after + 1, v[after]) for v in (self.row, self.batch, self.side)
            )

    def _assign(self, delivery: Batch, first: int, rows: int, cuts: list[tuple[int, int, int]]) -> None:
        fetched, samples, own = delivery.fetched, delivery.samples, slice(first, first + rows)
        if fetched and fetched.places and len(delivery.fields[fetched.field or ""].shape) and delivery.rows == rows:
            last_row = -1
            for (row, start, _), slot in sorted((place, slot) for slot, place in enumerate(fetched.places) if place):
                if row != last_row:
                    self.slot[first + row] = slot
                elif fetched.field == self._stream.tokens:
                    cuts.append((first + row, int(self.row_offsets[first + row]) + start, slot))
                last_row = row
        elif rows == 2 * samples and ((fetched and fetched.paired) or self._stream.loss_mask == STACKED_PAIR_MASK):
            self.slot[own] %= samples
            if self._stream.side == tables.PLAIN:
                self.side[own] = np.repeat([tables.CHOSEN, tables.REJECTED], samples)
        elif rows != samples:
            self.slot[own] = 0 if samples == 1 else -1

    def field(self, path: str | None) -> Any:
        if path is None:
            return None
        return np.concatenate([delivery.fields[path].array() for delivery in self._deliveries], axis=None)

    def cu_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Where `cu_seqlens` starts segments, and by how much it overruns each piece."""
        starts, overflow = [], np.zeros(len(self.slot), np.int64)
        for delivery, begin, end in zip(self._deliveries, self.batch_offsets, self.batch_offsets[1:]):
            bounds = delivery.fields[self._stream.cu_seqlens or ""].array().astype(np.int64)
            width = delivery.fields[self._stream.tokens].shape[1]
            # Either one list for the whole batch, or one a row.
            lists = (
                [(bounds.ravel(), begin, end)]
                if bounds.ndim < 2 or len(bounds) == 1
                else [(own, begin + row * width, begin + (row + 1) * width) for row, own in enumerate(bounds)]
            )
            for own, first, last in lists:
                own = own[: np.argmax(own) + 1] if len(own) else own  # the list itself may be padded
                starts.append(first + own[(own >= 0) & (own < last - first)])
                if len(own) and own[-1] > last - first:
                    overflow[np.searchsorted(self.offsets, last) - 1] = own[-1] - (last - first)
        return np.sort(np.concatenate(starts)), overflow


def encode_sequences(deliveries: list[Batch], stream: TokenFields, keep_tokens: bool) -> dict[str, Any]:
    """The columns of the `sequences` table."""
    pieces = _Pieces(deliveries, stream)
    padded, ignore = pieces.field(stream.tokens), deliveries[0].circumstances.ignore
    known = deliveries[0].real[stream.tokens] is not None
    real = np.concatenate([batch.real[stream.tokens] for batch in deliveries], axis=None) if known else None
    if stream.side == tables.DECODER and real is None:
        real = (padded >= 0) & (padded != ignore)
    real = None if real is None or real.all() else real
    offsets = pieces.offsets if real is None else offsets_of(_count(real, pieces.offsets))

    def unpadded(values: np.ndarray) -> np.ndarray:
        return values if real is None else values[real]

    lowest, highest = padded.min(initial=0), padded.max(initial=0)
    wrapped = unpadded(padded).astype(np.int32)  # as `digest_tokens` takes them
    tokens = wrapped if _INT32.min < lowest <= highest <= _INT32.max else _narrow(unpadded(padded))
    lengths = np.diff(offsets)
    data, edges = wrapped.data, offsets.tolist()
    run_starts = np.flatnonzero(_changes(tokens[1:] != tokens[:-1], offsets))
    columns: dict[str, Any] = {
        "batch": pieces.batch,
        "row": pieces.row,
        "slot": pieces.slot,
        "side": pieces.side,
        "length": lengths,
        "padding": np.diff(pieces.offsets) - lengths if known else None,
        "constant_tail": np.minimum(lengths, offsets[1:] - run_starts[np.searchsorted(run_starts, offsets[1:]) - 1]),
        "digest": np.array([digest_bytes(data[start:end]) for start, end in zip(edges, edges[1:])], np.uint64),
        "tokens": Lists(offsets, tokens) if keep_tokens else None,
        "label_kind": tables.NO_LABELS,
        "ignore": ignore,
        # Padding is left out, but the model embeds it too.
        "padding_max": 0 if real is None else _narrow(_reduce(np.maximum, padded * ~real, pieces.offsets)),
        "negative_ids": _count(padded < 0, pieces.offsets) if stream.side != tables.DECODER and lowest < 0 else 0,
    }
    columns |= _label_columns(pieces, stream, padded, real, offsets, ignore)
    if stream.spare:
        choices = [replace(stream, **_choice(role, path)) for role, path in stream.spare]
        columns["spare"] = _spare([_label_columns(pieces, each, padded, real, offsets, ignore) for each in choices])

    # A boundary at the start of a row is implied. One at the start of a joined sample is not.
    row_starts = offsets[np.searchsorted(pieces.offsets, pieces.row_offsets)]
    if (positions := pieces.field(stream.positions)) is not None and len(tokens):
        restarts = _changes(np.diff(unpadded(positions)) <= 0, row_starts)
        columns["position_starts"] = _by_piece(np.flatnonzero(restarts), offsets)
    is_numbered = stream.mask and deliveries[0].fields[stream.mask].array().max(initial=0) > 1
    segments = pieces.field(stream.segments or (stream.mask if is_numbered else None))
    if segments is not None and len(tokens):
        changes = _changes(np.diff(unpadded(segments)) != 0, row_starts)
        columns["segment_starts"] = _by_piece(np.flatnonzero(changes), offsets)
    if stream.cu_seqlens is not None:
        starts, columns["overflow"] = pieces.cu_starts()
        if real is not None:
            starts = starts[real[starts]]
            starts = (np.cumsum(real) - 1)[starts]
        columns["cu_starts"] = _by_piece(starts, offsets)
    return columns


def _choice(role: str, path: str) -> dict[str, Any]:
    return {"labels": path, "shift_labels": None} if role == "labels" else {"loss_mask": path}


def _spare(choices: list[dict[str, Any]]) -> Lists:
    runs: list[Lists] = [own["labelled"] for own in choices]
    rows = np.arange(len(runs[0].offsets) - 1)
    values = [
        np.broadcast_to(numbers, len(rows))
        for own, labelled in zip(choices, runs)
        for numbers in (np.diff(labelled.offsets), *(own[name] for name in tables.SPARE_NUMBERS))
    ]
    owners = np.concatenate([np.tile(rows, len(values)), *(np.repeat(rows, np.diff(own.offsets)) for own in runs)])
    joined = np.concatenate([*values, *(own.values for own in runs)])
    return Lists(offsets_of(np.bincount(owners)), joined[np.argsort(owners, kind="stable")])


def _label_columns(
    pieces: _Pieces, stream: TokenFields, padded: np.ndarray, real: np.ndarray | None, offsets: np.ndarray, ignore: int
) -> dict[str, Any]:
    labels = pieces.field(stream.shift_labels or stream.labels)
    loss_mask = pieces.field(stream.loss_mask)
    if labels is None and loss_mask is None:
        return {}
    kind = tables.LOSS_MASK if labels is None else tables.SHIFT_LABELS if stream.shift_labels else tables.LABELS
    labels = padded if labels is None else labels
    labelled = labels >= 0
    if ignore >= 0 and kind != tables.LOSS_MASK:
        labelled &= labels != ignore
    if loss_mask is not None:
        labelled &= loss_mask != 0
    same = labelled & (labels == padded)
    following = labelled.copy()
    following[:-1] &= labels[:-1] == padded[1:]
    # As unsigned numbers, negative labels are the largest, and the one nearest to 0 is the largest of all.
    negative = _reduce(np.maximum, labels.astype(np.int64, copy=False).view(np.uint64), pieces.offsets)
    padding_labels: Any = 0
    if real is not None:
        stray = labelled & ~real
        stray[:-1] &= ~(following[:-1] & real[1:] & ~same[:-1])  # the last pad of a row may predict its first token
        padding_labels = _count(stray, pieces.offsets)
        labels, labelled, same, following = labels[real], labelled[real], same[real], following[real]
    filled = offsets[:-1] < offsets[1:]
    last = offsets[1:][filled] - 1
    following[last] = labelled[last]
    last_label = np.full(len(filled), -1)
    last_label[filled] = np.where(labelled[last], labels[last], -1)

    run_starts = np.flatnonzero(_changes(labelled[1:] != labelled[:-1], offsets))[: len(labelled)]
    kept = labelled[run_starts]
    starts, ends = run_starts[kept], np.append(run_starts[1:], len(labelled))[: len(kept)][kept]
    runs = _by_piece(starts, offsets)
    return {
        "label_kind": kind,
        "labelled": Lists(2 * runs.offsets, np.column_stack([runs.values, runs.values + ends - starts]).ravel()),
        "labels": _count(labelled, offsets),
        "same": _count(same, offsets),
        "next": _count(following, offsets),
        "last_label": _narrow(last_label),
        "label_max": _narrow(_reduce(np.maximum, labels, offsets)),
        "negative_label": _narrow(np.minimum(negative, 0)),
        "padding_labels": padding_labels,
    }

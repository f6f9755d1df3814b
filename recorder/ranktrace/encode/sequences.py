"""Encodes the token rows of many batches at once. All rows are laid end to end, so no step loops over tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ranktrace.encode.fields import Stream
from ranktrace.format.arrow import Lists, offsets_of
from ranktrace.format.digest import digest_bytes
from ranktrace.format.tables import CHOSEN, DECODER, LABELS, LOSS_MASK, NO_LABELS, PLAIN, REJECTED, SHIFT_LABELS

if TYPE_CHECKING:
    from ranktrace.encode.deliveries import Delivery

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


class _Pieces:
    """The rows of some batches end to end, cut again wherever a collator joined samples."""

    def __init__(self, deliveries: list[Delivery], stream: Stream) -> None:
        self._deliveries, self._stream = deliveries, stream
        shapes = np.array([delivery.fields[stream.tokens].shape for delivery in deliveries])
        rows = shapes[:, 0]
        self.batch_offsets = offsets_of(rows * shapes[:, 1])
        self.row_offsets = self.offsets = offsets_of(np.repeat(shapes[:, 1], rows))
        first_rows = offsets_of(rows)
        self.row = np.arange(first_rows[-1]) - np.repeat(first_rows[:-1], rows)
        self.batch = np.repeat([delivery.batch for delivery in deliveries], rows)
        self.side = np.full(len(self.row), stream.side)
        self.slot = self.row.copy()
        self.extents: list[tuple[int, int]] | None = []  # where the samples lie, if all the rest is padding
        cuts: list[tuple[int, int, int]] = []
        for delivery, first, count, (_, width) in zip(deliveries, first_rows.tolist(), rows.tolist(), shapes.tolist()):
            self._assign(delivery, first, count, width, cuts)
        if cuts:
            after, at, slots = np.array(sorted(cuts)).T
            self.offsets = np.insert(self.offsets, after + 1, at)
            self.slot = np.insert(self.slot, after + 1, slots)
            self.row, self.batch, self.side = (
                np.insert(v, after + 1, v[after]) for v in (self.row, self.batch, self.side)
            )

    def _assign(self, delivery: Delivery, first: int, rows: int, width: int, cuts: list[tuple[int, int, int]]) -> None:
        fetched, samples, own = delivery.fetched, delivery.samples, slice(first, first + rows)
        located_here = fetched is not None and fetched.field == self._stream.tokens
        if not (fetched and located_here and fetched.exact):
            self.extents = None
        if fetched and fetched.places and len(delivery.fields[fetched.field or ""].shape) and delivery.rows == rows:
            last_row = -1
            for (row, start, length), slot in sorted(
                (place, slot) for slot, place in enumerate(fetched.places) if place
            ):
                at = int(self.row_offsets[first + row]) + start
                if row != last_row:
                    self.slot[first + row] = slot
                elif located_here:
                    cuts.append((first + row, at, slot))
                last_row = row
                if self.extents is not None:
                    self.extents.append((at, at + length))
        elif rows == 2 * samples and (
            fetched and fetched.paired or self._stream.fields.get("loss_mask") == "completion_mask"
        ):
            self.slot[own] %= samples
            if self._stream.side == PLAIN:
                self.side[own] = np.repeat([CHOSEN, REJECTED], samples)
        elif rows != samples:
            self.slot[own] = 0 if samples == 1 else -1

    def field(self, path: str | None) -> np.ndarray | None:
        if path is None:
            return None
        return np.concatenate([delivery.fields[path].array() for delivery in self._deliveries], axis=None)

    def real(self, mask: np.ndarray | None) -> np.ndarray | None:
        """Which positions are not padding; None if nothing tells."""
        fields, total = self._stream.fields, int(self.offsets[-1])
        if mask is not None:
            # An additive mask is 0 where tokens are real.
            return mask == 0 if total and mask.min() < 0 else mask != 0
        if (inverse := self.field(fields.get("padding_mask"))) is not None:
            return inverse == 0
        if self.extents and sum(end - start for start, end in self.extents) < total:
            edges = np.diff([0, *(edge for extent in self.extents for edge in extent), total])
            return np.repeat(np.arange(len(edges)) % 2 == 1, edges)
        if (lengths := self.field(fields.get("lengths"))) is not None:
            widths = np.diff(self.row_offsets)
            real = np.arange(total) < np.repeat(self.row_offsets[:-1] + lengths, widths)
            tokens = self.field(self._stream.tokens)
            # The name alone is weak evidence: the padding may be on the left, or the lengths of something else.
            if tokens is not None and (real.all() or np.ptp(tokens[~real]) == 0):
                return real
        return None

    def cu_starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Where `cu_seqlens` starts segments, and by how much it overruns each piece."""
        starts, overflow = [], np.zeros(len(self.slot), np.int64)
        for delivery, begin, end in zip(self._deliveries, self.batch_offsets, self.batch_offsets[1:]):
            bounds = delivery.fields[self._stream.fields["cu_seqlens"]].array().astype(np.int64)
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


def encode_sequences(deliveries: list[Delivery], stream: Stream, ignore: int, keep_tokens: bool) -> dict[str, Any]:
    """The columns of the `sequences` table."""
    pieces = _Pieces(deliveries, stream)
    padded, mask = pieces.field(stream.tokens), pieces.field(stream.fields.get("mask"))
    assert padded is not None
    real = pieces.real(mask)
    known = real is not None
    if stream.side == DECODER and real is None:
        real = (padded >= 0) & (padded != ignore)
    real = None if real is None or real.all() else real
    offsets = pieces.offsets if real is None else offsets_of(_count(real, pieces.offsets))

    def unpadded(values: np.ndarray) -> np.ndarray:
        return values if real is None else values[real]

    tokens = _narrow(unpadded(padded))
    lengths = np.diff(offsets)
    data, edges = tokens.data, offsets.tolist()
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
        "label_kind": NO_LABELS,
    }
    # Padding is left out, but the model embeds it too.
    if real is not None:
        columns["padding_max"] = _narrow(_reduce(np.maximum, padded * ~real, pieces.offsets))
    if stream.side != DECODER and padded.min(initial=0) < 0:
        columns["negative_ids"] = _count(padded < 0, pieces.offsets)
    columns |= _label_columns(pieces, stream, padded, real, offsets, ignore)

    # A boundary at the start of a row is implied. One at the start of a joined sample is not.
    row_starts = offsets[np.searchsorted(pieces.offsets, pieces.row_offsets)]
    if (positions := pieces.field(stream.fields.get("positions"))) is not None and len(tokens):
        columns["position_starts"] = _by_piece(
            np.flatnonzero(_changes(np.diff(unpadded(positions)) <= 0, row_starts)), offsets
        )
    segments = pieces.field(stream.fields.get("segments"))
    if segments is None and mask is not None and len(mask) and mask.max() > 1:
        segments = mask
    if segments is not None and len(tokens):
        columns["segment_starts"] = _by_piece(
            np.flatnonzero(_changes(np.diff(unpadded(segments)) != 0, row_starts)), offsets
        )
    if "cu_seqlens" in stream.fields:
        starts, columns["overflow"] = pieces.cu_starts()
        if real is not None:
            starts = (np.cumsum(real) - 1)[starts[real[starts]]]
        columns["cu_starts"] = _by_piece(starts, offsets)
    return columns


def _label_columns(
    pieces: _Pieces, stream: Stream, padded: np.ndarray, real: np.ndarray | None, offsets: np.ndarray, ignore: int
) -> dict[str, Any]:
    labels = pieces.field(stream.fields.get("shift_labels") or stream.fields.get("labels"))
    loss_mask = pieces.field(stream.fields.get("loss_mask"))
    if labels is None and loss_mask is None:
        return {}
    kind = LOSS_MASK if labels is None else SHIFT_LABELS if "shift_labels" in stream.fields else LABELS
    labels = padded if labels is None else labels
    labelled = labels >= 0
    if ignore >= 0 and kind != LOSS_MASK:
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
        "ignore": ignore,
        "padding_labels": padding_labels,
    }

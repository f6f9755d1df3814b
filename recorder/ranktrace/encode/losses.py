"""Turns a backward pass into its row of `losses`, and on a sampled one says which positions it scored."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ranktrace.encode.terms import Fields, Reading, Term, as_labels, as_mask, readings
from ranktrace.format.events import Gradients, Overlap, Scoring
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.field_names import role_by_name
from ranktrace.tensors.snapshot import Snapshot

MAIN_TERM = 0.1  # values that add up to within this share of a loss are losses; the rest may be an auxiliary term
ROUNDING = 0.02  # of a sum or a weight in bfloat16
MOST_READINGS = 4  # of one loss
_NO_NUMBERS = np.zeros(0, np.int32)


def _matrices(copies: dict[str, Snapshot]) -> Fields:
    arrays = {path: value.array() for path, value in copies.items() if value.shape and value.size}
    return {path: array.reshape(len(array), -1) for path, array in arrays.items()}


def _adds_up(reading: Reading, total: float, tolerance: float) -> bool:
    if reading.weights is None:
        return False
    own = float(reading.values @ reading.weights)
    return math.isclose(own, total, rel_tol=tolerance) or not (math.isfinite(own) or math.isfinite(total))


def _pieces(reading: Reading, fields: Fields) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns `rows`, `sums` and `counts`."""
    rows, width = reading.shape
    starts = np.arange(rows) * width
    for path, positions in fields.items():
        if positions.shape == reading.shape and role_by_name(path) == "positions":
            # Padding restarts at every position, and a sample goes on from its first.
            is_start = np.zeros(reading.shape, bool)
            is_start[:, 1:-1] = (positions[:, 1:-1] <= positions[:, :-2]) & (positions[:, 2:] > positions[:, 1:-1])
            starts = np.union1d(starts, np.flatnonzero(is_start))
    values = reading.values
    if reading.weights is not None and len(values) and 0 < (usual := np.abs(reading.weights).mean()) < math.inf:
        values = values * reading.weights / usual
    piece = starts.searchsorted(reading.places, "right") - 1
    counts = np.bincount(piece, minlength=len(starts)) * (reading.term.row_size or 1)
    return starts // width, np.bincount(piece, values, len(starts)), counts


def _bad_rows(fields: Fields, rows: int) -> tuple[np.ndarray, str | None]:
    """Of the field with the fewest. An additive mask has infinities in every row."""
    floats = {path: own for path, own in fields.items() if own.dtype.kind == "f" and len(own) == rows}
    for is_bad in (np.isnan, np.isinf):
        found = [(np.flatnonzero(is_bad(own).any(1)), path) for path, own in floats.items()]
        if found := [entry for entry in found if len(entry[0])]:
            return min(found, key=lambda entry: len(entry[0]))
    return _NO_NUMBERS, None


def _overlap(reading: Reading, selected: np.ndarray) -> Overlap:
    rows, columns = np.divmod(reading.places, reading.shape[1])
    padded = np.pad(selected, ((0, 0), (1, 1)))
    outside = {offset: rows[~padded[rows, columns + 1 + offset]] for offset in (0, -1, 1)}
    best = min(outside, key=lambda offset: len(outside[offset]))
    return Overlap(best, len(outside[best]), np.unique(outside[best]).tolist())


def _overlaps(
    reading: Reading, fields: Fields, select: Callable[[np.ndarray], np.ndarray | None]
) -> dict[str, Overlap]:
    alike = {path: select(own) for path, own in fields.items() if own.shape == reading.shape and own.shape[1] > 1}
    return {path: _overlap(reading, selected) for path, selected in alike.items() if selected is not None}


def _weight(reading: Reading, scale: float) -> float | None:
    weights = reading.weights
    if weights is None or not len(weights) or reading.term.has_class_weights or not np.isfinite(weights).all():
        return None
    if np.ptp(weights) > ROUNDING * np.abs(weights).max():
        return None
    return abs(float(weights.sum())) * (reading.term.row_size or 1) / scale


def encode_losses(jobs: list["Loss"]) -> Iterator[Output]:
    with np.errstate(all="ignore"):  # a job may have made numpy raise, and its losses may be anything
        return iter([output for job in jobs for output in job.outputs()])


@dataclass(slots=True)
class Loss:
    """The number that `backward` was called on, or a gradient norm."""

    kind: str
    step: int
    place: tuple[int, int]
    value: Snapshot
    scale: Snapshot | None = None
    terms: list[Term] = field(default_factory=list)
    copies: dict[str, Snapshot] = field(default_factory=dict)
    rows: int = 0
    matched: bool = False
    is_sampled: bool = False
    earlier: Snapshot | None = None  # the peaks of some gradients before it; with no rows, there were none
    size: int = 0
    encoder = staticmethod(encode_losses)

    def snapshots(self) -> list[Snapshot]:
        own = [each for each in (self.value, self.scale, self.earlier) if each is not None]
        return [*own, *self.copies.values(), *(each for term in self.terms for each in term.snapshots())]

    def ready(self) -> bool:
        return all(each.ready() for each in self.snapshots())

    def outputs(self) -> Iterator[Output]:
        total, scale = self.value.array().item(), self.scale.array().item() if self.scale else 1.0
        fields = _matrices(self.copies) if self.terms or not math.isfinite(total) else {}
        found = list(itertools.islice(readings(self.terms, fields, self.rows, self.matched), MOST_READINGS))
        losses = [each for each in found if not each.term.is_presumed or _adds_up(each, total, MAIN_TERM)]
        pieces = _pieces(losses[0], fields) if losses and losses[0].shape[0] <= self.rows else (_NO_NUMBERS,) * 3
        bad = (_NO_NUMBERS, None) if math.isfinite(total) else _bad_rows(fields, self.rows)
        kind = self.kind if self.scale is None else f"scaled-{self.kind}"
        yield "losses", (kind, self.step, *self.place, total / scale if scale else math.nan, *pieces, *bad)
        if self.is_sampled and scale:
            is_first = None if self.earlier is None else not self.earlier.array().any()
            for each in [each for each in found if each.term.targets is not None] or losses:
                weight, is_sole = _weight(each, scale), _adds_up(each, total, ROUNDING)
                by_class = each.term.row_size is None
                labels = _overlaps(each, fields, functools.partial(as_labels, ignore=each.term.ignore))
                masks, scored = _overlaps(each, fields, as_mask), len(each.places)
                yield event_row(
                    Scoring(*self.place, self.step, scored, masks, labels, weight, by_class, is_sole, is_first)
                )


def encode_gradients(jobs: list["GradientPair"]) -> Iterator[Output]:
    for job in jobs:
        before, after = job.before.array(), job.after.array()
        if before.any() and np.isfinite(before).all() and before.shape == after.shape:
            factors = (1.0, job.scale.array().item()) if job.scale else (1.0,)
            is_untouched = any(np.allclose(after.astype(float) * factor, before, ROUNDING, 0) for factor in factors)
            yield event_row(Gradients(job.step, is_untouched))


@dataclass
class GradientPair:
    step: int
    before: Snapshot
    after: Snapshot
    scale: Snapshot | None
    size: int = 0
    encoder = staticmethod(encode_gradients)

    def ready(self) -> bool:
        return all(each is None or each.ready() for each in (self.before, self.after, self.scale))

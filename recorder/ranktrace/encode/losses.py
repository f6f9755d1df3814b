"""Turns a backward pass into its row of `losses`, and on a sampled one says which positions it scored."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ranktrace.encode.terms import Fields, Reading, Term, as_labels, as_mask, readings
from ranktrace.format.arrow import Lists, build
from ranktrace.format.events import Overlap, Scoring
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.field_names import role_by_name
from ranktrace.tensors.snapshot import HostCopy, Snapshot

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
            starts = np.sort(np.append(starts, np.flatnonzero(is_start)))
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
    return Overlap(best, len(outside[best]), sorted(set(outside[best].tolist())))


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


def _stacked(snapshots: list[Any]) -> Snapshot:
    array = np.concatenate([each.array() for each in snapshots])
    return HostCopy(array.shape, snapshots[0].dtype, array.tobytes(), array.dtype)


def _together(jobs: list["Loss"]) -> Output | None:
    """Plain losses of one form are read as that of one tall batch. None if their rows are not in order."""
    term, terms = jobs[0].terms[0], [job.terms[0] for job in jobs]
    targets = term.targets and _stacked([each.targets for each in terms])
    whole = dataclasses.replace(term, values=_stacked([each.values for each in terms]), targets=targets)
    fields = _matrices({path: _stacked([job.copies[path] for job in jobs]) for path in jobs[0].id_fields})
    reading = next(readings([whole], fields, jobs[0].rows * len(jobs), jobs[0].matched), None)
    if reading is None or reading.shape[0] > jobs[0].rows * len(jobs):
        return None
    rows, sums, counts = _pieces(reading, fields)
    owners, rows = np.divmod(rows, reading.shape[0] // len(jobs))
    offsets = owners.searchsorted(np.arange(len(jobs) + 1))
    columns: dict[str, Any] = dict(
        zip(("kind", "step", "pass_id", "batch", "turn", "value"), zip(*map(Loss.head, jobs)))
    )
    columns |= {"rows": Lists(offsets, rows), "sums": Lists(offsets, sums), "counts": Lists(offsets, counts)}
    return "losses", build("losses", len(jobs), columns | {"bad_rows": Lists(0 * offsets, _NO_NUMBERS)})


def encode_losses(jobs: list["Loss"]) -> Iterator[Output]:
    groups: dict[Hashable, list[Loss]] = defaultdict(list)
    outputs: list[Output] = []
    with np.errstate(all="ignore"):  # a job may have made numpy raise, and its losses may be anything
        for job in jobs:
            groups[job.plain_form()].append(job)
        for form, group in groups.items():
            together = _together(group) if form is not None and len(group) > 1 else None
            outputs += [together] if together else (output for job in group for output in job.outputs())
    return iter(outputs)


@dataclass(slots=True)
class Loss:
    """The number that `backward` was called on, or a gradient norm."""

    kind: str
    step: int
    place: tuple[int, int, int]  # its pass, batch and turn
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

    def measure(self) -> int:
        """Sets `size`, once it is complete."""
        for each in self.copies.values():
            self.size += each.size
        for term in self.terms:
            self.size += 4 * term.values.size  # with its targets and weights
        return self.size

    def ready(self) -> bool:
        return all(each.ready() for each in self.snapshots())

    @property
    def id_fields(self) -> list[str]:
        return [
            path
            for path, value in self.copies.items()
            if value.shape and value.dtype.startswith(("int", "uint", "bool"))
        ]

    def head(self) -> tuple[str, int, int, int, int, float]:
        """The first columns of its row."""
        total = self.value.array().item()
        if self.scale is None:
            return self.kind, self.step, *self.place, total
        scale = self.scale.array().item()
        return f"scaled-{self.kind}", self.step, *self.place, total / scale if scale else math.nan

    def plain_form(self) -> Hashable:
        """Equal for losses that can be read together. None unless it is finite, and one term that was not weighed."""
        if self.is_sampled or len(self.terms) != 1 or not math.isfinite(self.value.array().item()):
            return None
        term = self.terms[0]
        if term.is_presumed or term.weights is not None:
            return None
        shapes = [(path, value.shape, value.dtype) for path, value in self.copies.items()]
        return term.values.shape, term.ignore, term.reduction, term.row_size, self.rows, self.matched, *shapes

    def outputs(self) -> Iterator[Output]:
        total, scale = self.value.array().item(), self.scale.array().item() if self.scale else 1.0
        fields = _matrices(self.copies) if self.terms or not math.isfinite(total) else {}
        found = list(itertools.islice(readings(self.terms, fields, self.rows, self.matched), MOST_READINGS))
        losses = [each for each in found if not each.term.is_presumed or _adds_up(each, total, MAIN_TERM)]
        pieces = _pieces(losses[0], fields) if losses and losses[0].shape[0] <= self.rows else (_NO_NUMBERS,) * 3
        bad = (_NO_NUMBERS, None) if math.isfinite(total) else _bad_rows(fields, self.rows)
        yield "losses", (*self.head(), *pieces, *bad)
        if self.is_sampled and scale:
            is_first = None if self.earlier is None else not self.earlier.array().any()
            for each in [each for each in found if each.term.targets is not None] or losses:
                weight, is_sole = _weight(each, scale), _adds_up(each, total, ROUNDING)
                by_class = each.term.row_size is None
                labels = _overlaps(each, fields, functools.partial(as_labels, ignore=each.term.ignore))
                masks, scored = _overlaps(each, fields, as_mask), len(each.places)
                yield event_row(
                    Scoring(*self.place[:2], self.step, scored, masks, labels, weight, by_class, is_sole, is_first)
                )

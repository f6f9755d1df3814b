"""A term of a loss, and where in the delivered batch each of its values lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ranktrace.tensors.field_names import role_by_name
from ranktrace.tensors.snapshot import Snapshot

UNREDUCED, MEAN, SUM = range(3)  # as torch numbers them

Fields = dict[str, np.ndarray]


@dataclass(slots=True)
class Term:
    """One value for each target; with no targets, one for each position of `shape`, or else for each row."""

    values: Snapshot
    reduction: int
    targets: Snapshot | None = None
    ignore: int | None = None
    row_size: int | None = None  # each value is the sum of so many
    shape: tuple[int, int] | None = None
    is_presumed: bool = False  # its values are losses only if they add up to the loss
    has_class_weights: bool = False
    weights: Snapshot | None = None  # the gradient that reached it

    def snapshots(self) -> list[Snapshot]:
        return [each for each in (self.values, self.targets, self.weights) if each is not None]


class Reading(NamedTuple):
    """The scored values of one or more terms."""

    shape: tuple[int, int]  # of the batch's field
    places: np.ndarray  # of each value in that field, flattened
    values: np.ndarray
    weights: np.ndarray | None  # None where the gradient was not watched
    term: Term


def as_mask(field: np.ndarray) -> np.ndarray | None:
    """The positions that a field selects if it is a mask; None if it cannot be one."""
    return field != 0 if field.min() >= 0 and (field.dtype.kind == "f" or field.max() <= 1) else None


def as_labels(field: np.ndarray, ignore: int | None) -> np.ndarray | None:
    return (field >= 0) & (field != (-1 if ignore is None else ignore)) if field.dtype.kind in "iu" else None


def _layouts(shape: tuple[int, int], size: int) -> Iterator[np.ndarray]:
    """The places of a field's positions as a loss may take them: all, or all but the first, in either order."""
    rows, width = shape
    if size not in (rows * width, rows * (width - 1)):
        return
    whole = np.arange(rows * width).reshape(shape)
    if size == whole.size:
        yield whole.ravel()
        # Shifted, and padded back to its width. The last place is no target, or one that no field holds.
        yield np.minimum(whole + 1, whole[:, -1:]).ravel()
        yield whole.T.ravel()
    else:
        yield whole[:, 1:].ravel()
        yield whole[:, 1:].T.ravel()


def _selections(shape: tuple[int, int], size: int, fields: Fields, ignore: int | None) -> Iterator[np.ndarray]:
    """The same for a loss that is given only the positions that some field selects."""
    whole = np.arange(shape[0] * shape[1]).reshape(shape)
    alike = [field for field in fields.values() if field.shape == shape]
    for selected in (each for field in alike for each in (as_labels(field, ignore), as_mask(field))):
        if selected is not None:
            later = whole[:, 1:]
            for places, chosen in ((whole, selected), (later, selected[:, 1:]), (later, selected[:, :-1])):
                if np.count_nonzero(chosen) == size:
                    yield places[chosen]


def _locate(
    targets: np.ndarray, is_scored: np.ndarray, fields: Fields, ignore: int | None
) -> tuple[tuple[int, int], np.ndarray] | None:
    """The shape of the field that holds the scored targets, and the place of each in it."""
    wanted = targets[is_scored]
    paths = sorted(fields, key=lambda path: role_by_name(path) not in ("labels", "shift_labels"))
    holders = [fields[path] for path in paths if fields[path].dtype.kind in "iu"]
    for is_dense in (True, False):
        for field in holders:
            shape, size = field.shape, targets.size
            for places in _layouts(shape, size) if is_dense else _selections(shape, size, fields, ignore):
                if np.array_equal(field.take(places := places[is_scored]), wanted):
                    return shape, places
    return None


def _is_scored(term: Term) -> np.ndarray:
    is_scored = np.ones(term.values.shape, bool)
    if term.targets is not None and term.ignore is not None:
        is_scored = term.targets.array() != term.ignore
    if term.reduction == UNREDUCED:
        is_scored &= False if term.weights is None else term.weights.array() != 0
    if term.shape is not None:  # the model may have put 0 in the place of what it ignores
        is_scored &= term.values.array() != 0
    return is_scored


def _weights(term: Term, is_scored: np.ndarray) -> np.ndarray | None:
    if term.weights is None:
        return None
    count = max(np.count_nonzero(is_scored) * (term.row_size or 1), 1) if term.reduction == MEAN else 1
    return np.broadcast_to(term.weights.array() / count, is_scored.shape).astype(np.float64)


def _read(terms: list[Term], fields: Fields, rows: int, matched: bool) -> Reading | None:
    """Several terms are the chunks of one loss: cut from the flat batch, or from each of its rows."""
    first, scored = terms[0], [_is_scored(term) for term in terms]
    weights = [own for term, is_scored in zip(terms, scored) if (own := _weights(term, is_scored)) is not None]
    is_by_row = len(terms) > 1 and not any(len(each) % rows for each in scored)
    for parts in (1, rows) if is_by_row else (1,):

        def joined(arrays: list[np.ndarray], parts: int = parts) -> np.ndarray:
            return arrays[0] if len(arrays) == 1 else np.hstack([each.reshape(parts, -1) for each in arrays]).ravel()

        is_scored, found = joined(scored), None
        if first.targets is not None:
            targets = joined([term.targets.array() for term in terms if term.targets is not None])
            found = _locate(targets, is_scored, fields, first.ignore)
        elif first.shape is not None and matched:
            (_, width), places = first.shape, np.flatnonzero(is_scored)
            is_shifted = not any(field.shape == first.shape for field in fields.values())
            found = (first.shape[0], width + is_shifted), places + is_shifted * (places // width + 1)
        elif first.shape is None and matched and len(is_scored) == rows:
            found = (rows, 1), np.flatnonzero(is_scored)
        if found is not None:
            values = joined([term.values.array() for term in terms])[is_scored].astype(np.float64)
            return Reading(*found, values, joined(weights)[is_scored] if len(weights) == len(terms) else None, first)
    return None


def readings(terms: list[Term], fields: Fields, rows: int, matched: bool) -> Iterator[Reading]:
    """Of the terms that can be tied to the batch, those with targets first. `fields` are all matrices."""
    terms = [term for term in terms if term.reduction != UNREDUCED or term.weights is not None]
    chunks = [term for term in terms if term.targets is not None]
    if len(chunks) > 1 and (whole := _read(chunks, fields, rows, matched)):
        return iter([whole])
    ordered = sorted(terms, key=lambda term: term.targets is None)
    return filter(None, (_read([term], fields, rows, matched) for term in ordered))

"""Compares what a model, an embedding or a loss was really given with the delivered batch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.encode.fields import FEWEST_FLAT_TOKENS
from ranktrace.format.events import Probe, Slice
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot

MOST_TARGETS = 0.75  # of a flat row; samples of eight tokens, shifted twice, leave so many


def _is_behind(given: np.ndarray, labels: np.ndarray) -> bool:
    """A decoder is given its labels one position late, with a pad token for each that is ignored."""
    is_kept = labels[:, :-1] >= 0
    return bool(is_kept.any() and (given[:, 1:] == labels[:, :-1])[is_kept].all())


def _ahead(given: np.ndarray, row: np.ndarray) -> str | None:
    """In a flat row, targets that were shifted sample by sample differ from the tokens where two samples meet."""
    for how, shift in (("shifted", 1), ("twice", 2)):
        size = min(len(given), len(row) - shift)
        fits = len(row) - shift <= len(given) <= len(row) and size >= FEWEST_FLAT_TOKENS
        if fits and (given[:size] == row[shift : shift + size]).mean() > MOST_TARGETS:
            return how
    return None


def _is_two_ahead(given: np.ndarray, field: np.ndarray) -> bool:
    rows, width = field.shape
    if width < 4 or given.size not in (rows * (width - 2), rows * (width - 1)):
        return False
    return np.array_equal(given.reshape(rows, -1)[:, : width - 2], field[:, 2:])


def _relation(given: np.ndarray, field: np.ndarray, is_lookup: bool) -> str | None:
    given = given.ravel()
    field = field[:, 0] if field.ndim == 3 and field.shape[1] == 1 else np.atleast_2d(field)
    if np.array_equal(given, field.ravel()):
        return "same"
    if field.ndim != 2 or field.shape[1] < 2:
        return None
    if np.array_equal(given, field[:, 1:].ravel()):
        return "shifted"
    if given.size == field.size and np.array_equal(given.reshape(field.shape)[:, :-1], field[:, 1:]):
        return "shifted"
    if is_lookup and any(np.array_equal(given, part.ravel()) for part in (field[:, :-1], field.T)):
        return "same"
    if is_lookup and given.size == field.size and _is_behind(given.reshape(field.shape), field):
        return "behind"
    if is_lookup:
        return None
    if _is_two_ahead(given, field):
        return "twice"
    return _ahead(given, field[0]) if len(field) == 1 else None


def _slice_of(given: np.ndarray, field: np.ndarray) -> Slice | None:
    """Context parallelism may join a row's parts from both ends, and that is no view of the batch."""
    if given.ndim != 2 or field.ndim != 2 or len(given) != len(field) or given.shape[1] < 2:
        return None
    if (parts := round(field.shape[1] / given.shape[1])) < 2:
        return None
    starts = np.flatnonzero(((field[:, :-1] == given[:, :1]) & (field[:, 1:] == given[:, 1:2])).all(0))
    return Slice(parts, not starts[0]) if len(starts) else None


def encode_probes(jobs: list["Comparison"]) -> Iterator[Output]:
    for job in jobs:
        for path, value in job.fields.items():
            if how := _relation(job.given.array(), value.array(), job.event.given_to == "embedding"):
                job.event.relations[path] = how
        if job.may_be_slice:
            slices = (_slice_of(job.given.array(), value.array()) for value in job.fields.values())
            yield from map(event_row, itertools.islice(filter(None, slices), 1))
        yield event_row(job.event)


@dataclass
class Comparison:
    given: Snapshot
    fields: dict[str, Snapshot]
    event: Probe
    size: int
    may_be_slice: bool
    encoder = staticmethod(encode_probes)

    def ready(self) -> bool:
        return self.given.ready() and all(value.ready() for value in self.fields.values())

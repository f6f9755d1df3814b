"""Compares what a model, an embedding or a loss was really given with the delivered batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ranktrace.format.events import Probe
from ranktrace.runtime.writer import Output, event_row
from ranktrace.tensors.snapshot import Snapshot


def _is_behind(given: np.ndarray, labels: np.ndarray) -> bool:
    """A decoder is given its labels one position late, with a pad token for each that is ignored."""
    is_kept = labels[:, :-1] >= 0
    return bool(is_kept.any() and (given[:, 1:] == labels[:, :-1])[is_kept].all())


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
    return None


def encode_probes(jobs: list["Comparison"]) -> Iterator[Output]:
    for job in jobs:
        for path, value in job.fields.items():
            if how := _relation(job.given.array(), value.array(), job.event.given_to == "embedding"):
                job.event.relations[path] = how
        yield event_row(job.event)


@dataclass
class Comparison:
    given: Snapshot
    fields: dict[str, Snapshot]
    event: Probe
    size: int
    encoder = staticmethod(encode_probes)

    def ready(self) -> bool:
        return self.given.ready() and all(value.ready() for value in self.fields.values())

"""Takes snapshots of rows on their way to a result: model outputs, gathered tensors, and what is finally saved."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ranktrace.encode.predictions import Values
from ranktrace.format.events import ResultMade
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import user_site
from ranktrace.tensors.columns import MOST_COLUMNS, Column, array_column, columns_of
from ranktrace.tensors.containers import flatten
from ranktrace.tensors.snapshot import COPY_BYTES, Snapshot, unwrapped

# A column that is far longer than the samples could fill holds pixels or weights, and would only swell the trace.
SHORT_COLUMN = 1024  # rows; always recorded
FREE_ROWS, ROWS_A_SAMPLE = 2**18, 64  # for longer columns of each kind, in all
PART_BYTES = 256  # a guess at the Python objects of one snapshot


def record_values(recording: Recording, job: Values) -> None:
    if job.parts and all(part.has_content for part in job.parts):
        job.index_limit = recording.largest_dataset
        recording.put(job, job.size + PART_BYTES * len(job.parts))


def _has_room(recording: Recording, kind: str, rows: int) -> bool:
    if rows <= SHORT_COLUMN:
        return True
    # Only these may hold the rows of every rank.
    ranks = recording.group_rank[1] if recording.group_rank and kind == "result" else 1
    if recording.counts["rows", kind] + rows > FREE_ROWS + ROWS_A_SAMPLE * ranks * recording.delivered_rows:
        return False
    recording.counts["rows", kind] += rows
    return True


def record_column(recording: Recording, kind: str, place: tuple[int, int], owner: int, column: Column) -> None:
    """A long column goes to the writer a block at a time, as several rows of the table."""
    if not _has_room(recording, kind, column.rows):
        return
    block: list[Snapshot] = []
    size, is_whole = 0, True
    for part in column.parts:
        size += part.size + PART_BYTES
        if block and size > COPY_BYTES:
            is_whole = False
            record_values(recording, Values(kind, place, owner, column.path, block, is_whole))
            block, size = [], part.size
        block.append(part)
    record_values(recording, Values(kind, place, owner, column.path, block, is_whole))


def output_columns(output: Any, samples: int) -> Iterator[Column]:
    """A detector returns a dict for each sample, and other models a row of each tensor."""
    if type(output) is list and len(output) == samples and all(type(each) is dict for each in output):
        return itertools.islice((column for column in columns_of(output) if column.path.endswith("[*]")), 2)
    return (array_column(path, tensor) for path, tensor in _tensors_in(output, 2))


def _tensors_in(value: Any, most: int) -> Iterator[tuple[str, torch.Tensor]]:
    """The first few tensors with rows, leaving out caches and the states of every layer."""
    fields = {"": value} if isinstance(value, torch.Tensor) else flatten(value)[1]
    found = [
        (path, field)
        for path, field in fields.items()
        if isinstance(field, torch.Tensor)
        and field.ndim
        and path.count(".") < 2
        and not path.startswith(("past_", "hidden_states.", "attentions."))
    ]
    return ((path, unwrapped(field)) for path, field in found[:most])


def record_result(recording: Recording, name: str, how: str, value: Any, file: int | None = None) -> None:
    """Record something that was `saved`, `returned` by a library, `scored` by one, or `named` by the user."""
    if recording.latest is not None:
        record_columns(recording, ResultMade(-1, name, how, user_site(), recording.place, file), columns_of(value))


def record_columns(recording: Recording, made: ResultMade, columns: Iterable[Column]) -> None:
    number = recording.number("result") if made.how == "named" else None
    for column in itertools.islice(columns, MOST_COLUMNS):
        number = recording.number("result") if number is None else number
        record_column(recording, "result", recording.place, number, column)
    # Last, so that a trace that is cut off never shows a part of a result as all of it.
    if number is not None:
        made.id = number
        recording.event(made)

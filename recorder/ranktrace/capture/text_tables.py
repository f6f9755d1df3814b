"""Reads a file of JSON, JSON lines or separated values as the columns that a job put in it."""

import contextlib
import csv
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ranktrace.tensors.columns import MOST_COLUMNS, Column, array_column, columns_of

TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
MOST_LINES = 2**18


def _typed(cells: Sequence[str]) -> Any:
    """An array of numbers if every cell is one, and otherwise the texts."""
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            return np.array(list(map(kind, cells)), np.int64 if kind is int else np.float64)
    if set(cells) <= {"True", "False"}:
        return np.array(cells) == "True"
    return list(cells)


def _has_header(columns: list[Sequence[str]], bodies: list[Any], is_plain_text: bool) -> bool:
    numeric = [column for column, body in zip(columns, bodies) if type(body) is not list]
    if not numeric:
        return not is_plain_text
    # pandas numbers the columns that have no name.
    is_numbered = len(columns) > 1 and [column[0] for column in columns] == list(map(str, range(len(columns))))
    return is_numbered or any(type(_typed(column[:1])) is list for column in numeric)


def _separated(lines: list[str], path: str) -> Iterator[Column]:
    is_plain_text = path.endswith(".txt")
    delimiter = "\t" if "\t" in lines[0] else " " if is_plain_text and "," not in lines[0] else ","
    rows = [row for row in csv.reader(lines, delimiter=delimiter) if row]
    if len(rows) < 2 or len(set(map(len, rows))) > 1:
        return
    cells: list[Sequence[str]] = list(zip(*rows))
    columns = [_typed(column[1:]) for column in cells]
    if _has_header(cells, columns, is_plain_text):
        names = [column[0] for column in cells]
    else:
        names, columns = list(map(str, range(len(cells)))), list(map(_typed, cells))
    # A row of scores is written one to a cell.
    scores = [column for column in columns if type(column) is not list and column.dtype.kind == "f"]
    if len(scores) > 1:
        yield array_column("scores", np.column_stack(scores))
    for name, column in zip(names[:MOST_COLUMNS], columns):
        yield from columns_of(column, name)


def table_in(path: str) -> Iterator[Column]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, MOST_LINES + 1))
    if len(lines) > MOST_LINES:
        return iter(())
    if not path.endswith(("json", "jsonl")):
        return _separated(lines, path) if lines else iter(())
    try:
        return columns_of(json.loads("".join(lines)))
    except json.JSONDecodeError:
        return columns_of([json.loads(line) for line in lines if not line.isspace()])

"""Damages example bundles at random. For a longer pass: `python -m tests.analyzer.reading.mutations FIRST LAST`."""

import random
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from tests.analyzer.reading.editing import edit_events, read_table, unpack, write_table
from tests.support.commands import ranktrace
from traces.cases import examples

_ODD_NUMBERS = [0, 1, -1, -2, 3, 100, 2**15, 2**31 - 1, -(2**31), 2**62]
_ODD_VALUES = [*_ODD_NUMBERS, None, True, "", "x", [], {}, [[]], 0.5]


def _damage_bytes(rng, folder):
    file = rng.choice(sorted(folder.glob("*.arrow")))
    data = bytearray(file.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 8])):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    file.write_bytes(data)


def _changed(rng, value):
    if isinstance(value, (dict, list)) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _changed(rng, value[key])
        return value
    return rng.choice(_ODD_NUMBERS if type(value) is int and rng.random() < 0.8 else _ODD_VALUES)


def _damage_event(rng, folder):
    edit_events(folder, rng.choice(sorted(set(read_table(folder, "events")["kind"]))), lambda each: _changed(rng, each))


def _damage_column(rng, folder):
    table = rng.choice(sorted(file.stem for file in folder.glob("*.arrow")))
    frame = read_table(folder, table)
    column = frame[rng.choice(frame.columns)]
    values = column.to_list()
    for at in range(len(values)) if rng.random() < 0.5 else rng.sample(range(len(values)), min(len(values), 2)):
        values[at] = (
            _changed(rng, values[at])
            if column.dtype.is_numeric() or column.dtype == pl.List
            else rng.choice(["", "x", "[]", None])
        )
    is_list = column.dtype == pl.List
    values = [
        [n for n in each if type(n) is int]
        if is_list and type(each) is list
        else None
        if is_list or isinstance(each, (list, dict))
        else each
        for each in values
    ]
    write_table(folder, table, frame.with_columns(pl.Series(column.name, values, column.dtype, strict=False)))


def check_mutant(seed, scratch):
    rng = random.Random(seed)
    trace = unpack(rng.choice(examples()), scratch / "trace")
    folder = rng.choice(sorted(trace.glob("attempt-*/rank-*")))
    rng.choice([_damage_bytes, _damage_event, _damage_column])(rng, folder)
    command = rng.choice([["check"]] * 4 + [["show"], ["show", "--sample", 1], ["bundle", "-o", scratch / "bug.zip"]])
    result = ranktrace(command[0], trace, *command[1:])
    assert result.status in (0, 1, 2, 3)
    assert result.errors.count("\n") <= 1 and "Traceback" not in result.errors
    # A rule that meets nonsense may fail, but then nothing is called clean.
    assert result.status == 2 or "the rule itself failed" not in result.output
    return result


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        with tempfile.TemporaryDirectory() as scratch:
            began = time.monotonic()
            result = check_mutant(seed, Path(scratch))
            text = " ".join((result.errors or result.output).split())
            if "failed with" in result.errors or "the rule itself failed" in text or time.monotonic() - began > 5:
                at = max(0, text.find("the rule itself failed") - 40)
                print(seed, f"{time.monotonic() - began:.1f}s", text[at : at + 160], flush=True)

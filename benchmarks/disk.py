"""What a trace costs on disk at one step a second, and what a flush costs the writer."""

import functools
import json
import shutil
import statistics
import sys

from benchmarks.timing import run
from benchmarks.weeks import STEPS

# Rows in a batch, tokens in a row, and steps to record.
SHAPES = {"4x16": (4, 16, 3000), "8x8": (8, 8, 3000), "8x8192": (8, 8192, 100)}


def _record(folder, shape, steps=None, *options):
    """Returns the writer's CPU seconds a flush."""
    rows, length, usual_steps = SHAPES[shape]
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "benchmarks.paced", folder, steps or usual_steps, rows, length, *options]
    return json.loads(run(*command).output)


def _size(shape, work, pairs):
    folder, steps = work / "disk", SHAPES[shape][2]
    for label, length, options in (("", steps, ()), (" past the token cap", 3000, (0,))):
        _record(folder, shape, length, *options)
        yield f"{sum(file.stat().st_size for file in folder.rglob('*.arrow*')) / length:,.0f} bytes a step{label}"
    shutil.rmtree(folder)


def _flush(shape, work, pairs):
    seconds = sorted(_record(work / "disk", shape, 300) for _ in range(pairs or 5))
    shutil.rmtree(work / "disk")
    spread = f"{1000 * seconds[0]:.2f}-{1000 * seconds[-1]:.2f}"
    yield f"{1000 * statistics.median(seconds):.2f} ms ({spread}) of the writer's CPU a flush, encoders included"


def _weeks(work, pairs):
    recorded, folder = work / "disk", work / "weeks"
    _record(recorded, "4x16", 1500)
    found = json.loads(run(sys.executable, "-m", "benchmarks.weeks", recorded, folder).output)
    shutil.rmtree(recorded)
    shutil.rmtree(folder)
    size, files = found["bytes"], found["files"]
    yield f"{STEPS:,} steps: {size / 1e6:,.0f} MB in {files} files, or {size / STEPS:.0f} bytes a step"
    yield "CPU: {open:.2f} s to open, {window:.2f} s to read 100 steps, {whole:.1f} s to read all".format(**found)


SUITES = {f"disk/size-{shape}": functools.partial(_size, shape) for shape in SHAPES}
SUITES |= {f"disk/flush-{shape}": functools.partial(_flush, shape) for shape in ("4x16", "8x8192")}
SUITES["disk/weeks"] = _weeks

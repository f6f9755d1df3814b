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
CAPPED_STEPS = 600


def _record(folder, shape, steps, token_cap=2**31):
    """Returns the writer's CPU seconds a flush."""
    rows, length, _ = SHAPES[shape]
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "benchmarks.paced", folder, steps, rows, length, token_cap]
    return json.loads(run(*command).output)


def _take_bytes(folder):
    size = sum(file.stat().st_size for file in folder.rglob("*.arrow*"))
    shutil.rmtree(folder)
    return size


def _size(shape, work, pairs):
    folder, steps = work / "disk", SHAPES[shape][2]
    _record(folder, shape, steps)
    yield f"{_take_bytes(folder) / steps:,.0f} bytes a step"


def _capped_size(work, pairs):
    _record(work / "disk", "8x8192", CAPPED_STEPS, token_cap=0)
    yield f"{_take_bytes(work / 'disk') / CAPPED_STEPS:,.0f} bytes a step of 8 x 8,192 tokens, past the token cap"


def _flush(shape, work, pairs):
    seconds = sorted(_record(work / "disk", shape, 300) for _ in range(pairs or 5))
    shutil.rmtree(work / "disk")
    spread = f"{1000 * seconds[0]:.2f}-{1000 * seconds[-1]:.2f}"
    yield f"{1000 * statistics.median(seconds):.2f} ms ({spread}) of the writer's CPU a flush, encoders included"


def _weeks(mount, work, pairs):
    recorded, folder = work / "disk", work / "weeks"
    _record(recorded, "4x16", 1500)
    found = json.loads(run(sys.executable, "-m", "benchmarks.weeks", recorded, folder, mount).output)
    shutil.rmtree(recorded)
    shutil.rmtree(folder)
    size, files = found["bytes"], found["files"]
    yield f"{STEPS:,} steps: {size / 1e6:,.0f} MB in {files} files, or {size / STEPS:.0f} bytes a step"
    yield "CPU: {open:.2f} s to open, and {again:.3f} s to open again".format(**found)
    yield "CPU: {window:.3f} s to read 100 steps, and {whole:.1f} s to read all".format(**found)


SUITES = {f"disk/size-{shape}": functools.partial(_size, shape) for shape in SHAPES}
SUITES |= {f"disk/flush-{shape}": functools.partial(_flush, shape) for shape in ("4x16", "8x8192")}
SUITES["disk/size-capped"] = _capped_size
SUITES |= {f"disk/weeks-{mount}": functools.partial(_weeks, mount) for mount in ("usual", "write-once")}

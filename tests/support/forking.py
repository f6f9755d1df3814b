"""Records a script in a process forked from one that has already imported torch, which saves seconds a job."""

import contextlib
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import ranktrace

TIMEOUT_SECONDS = 180

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pyarrow"])


def _run(script, arguments, folder, disguise, options):
    with open(folder / "output.txt", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(script))
    with ranktrace.start(folder / "trace", **options), disguise():
        runpy.run_path(script, run_name="__main__")


def record_forked(script, arguments, folder: Path, crashes=False, disguise=contextlib.nullcontext, **options):
    """Returns the trace folder. `options` go to `ranktrace.start`."""
    process = _context.Process(target=_run, args=(str(script), list(arguments), folder, disguise, options))
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    assert process.exitcode is not None and (process.exitcode != 0) == crashes, (folder / "output.txt").read_text()
    return folder / "trace"

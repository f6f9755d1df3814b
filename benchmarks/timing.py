"""Times whole commands, side by side."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

RANKTRACE = [sys.executable, "-m", "ranktrace_analyzer"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    output: str
    errors: str


def run(*command, statuses=(0,)):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode not in statuses:
            raise SystemExit(f"{errors.read()}\n{command} exited with {process.returncode}")
        return Cost(
            seconds, usage.ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6), output.read(), errors.read()
        )


def interleave(rounds, **measures):
    """Each measure once a round, with the order reversed every other round so that drift cancels."""
    results = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            results[name].append(measures[name]())
    return results


def ratio(values, baselines):
    ratios = sorted(value / baseline for value, baseline in zip(values, baselines))
    digits = 3 if ratios[-1] < 1.5 else 2
    return f"{statistics.median(ratios):.{digits}f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"

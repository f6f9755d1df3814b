"""What the commands cost on small and large traces, against merely reading them."""

import functools
import json
import statistics
import sys

from benchmarks.large_traces import SHAPES
from benchmarks.timing import RANKTRACE, interleave, ratio, run
from traces.cases import FOLDER

READ_ALL = """
import pathlib, sys, pyarrow as pa
for path in pathlib.Path(sys.argv[1]).rglob("*.arrow"):
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        for number in range(reader.num_record_batches):
            reader.get_batch(number)
"""
THROUGH_PYTHON = "import sys; from ranktrace_analyzer import Trace; Trace(sys.argv[1]).check()"


def _command(*arguments):
    return functools.partial(run, *RANKTRACE, *arguments, statuses=(0, 1))


def _line(costs, name, baseline):
    seconds, base = ([cost.seconds for cost in costs[key]] for key in (name, baseline))
    memory = max(cost.megabytes for cost in costs[name])
    return f"{name}: {statistics.median(seconds):.2f} s, {ratio(seconds, base)} {baseline}, {memory:,.0f} MB"


def cold(work, pairs):
    for case in ("padded-gather", "sharegpt-roles"):
        bundle = FOLDER / case / "broken.zip"
        costs = interleave(
            pairs or 15,
            importing=lambda: run(sys.executable, "-c", "import polars, pyarrow"),
            check=_command("check", bundle),
            python=functools.partial(run, sys.executable, "-c", THROUGH_PYTHON, bundle),
        )
        yield from (f"{case}, {_line(costs, name, 'importing')}" for name in ("check", "python"))


def large(name, work, pairs):
    trace, shape = work / name, SHAPES[name]
    if not trace.exists():
        run(sys.executable, "-m", "benchmarks.large_traces", name, work / f"{name}.part")
        (work / f"{name}.part").rename(trace)
    costs = interleave(
        pairs or 3,
        reading=lambda: run(sys.executable, "-c", READ_ALL, trace),
        check=_command("check", trace, "--format", "json"),
        python=lambda: run(sys.executable, "-c", THROUGH_PYTHON, trace),
        show=_command("show", trace),
        sample=_command("show", trace, "--sample", shape.samples // 3),
        report=_command("report", trace, "-o", work / "report.html", "--force"),
        diff=_command("diff", trace, trace),
        bundle=_command("bundle", trace, "-o", work / "bundle.zip", "--force"),
    )
    for source, output in (
        ("trace", costs["check"][0].output),
        ("bundle", _command("check", work / "bundle.zip", "--format", "json")().output),
    ):
        report = json.loads(output)
        found = {each["rule"]: each["samples"] for each in report["findings"] if each["severity"] != "note"}
        if found != shape.planted or (source == "trace" and report["doubts"]):
            raise SystemExit(
                f"the {source} of {name} does not give its planted faults: {str(found)[:300]}, {report['doubts']}"
            )
    stored = sum(file.stat().st_size for file in trace.rglob("*.arrow"))
    sizes = ", ".join(f"{file} {(work / file).stat().st_size / 1e6:.2f} MB" for file in ("report.html", "bundle.zip"))
    seconds = statistics.median(cost.seconds for cost in costs["reading"])
    yield f"{stored / 1e6:,.0f} MB, read in {seconds:.2f} s; planted faults found; {sizes}"
    yield from (_line(costs, command, "reading") for command in ("check", "python"))
    yield from (_line(costs, command, "check") for command in ("show", "sample", "report", "diff", "bundle"))


SUITES = {"check/cold": cold} | {f"check/{name}": functools.partial(large, name) for name in SHAPES}

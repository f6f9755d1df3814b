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
ONLY_CHECKED = ("10m-copied", "100m-samples", "100m-in-10-epochs")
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


def _made(name, work):
    if not (trace := work / name).exists():
        run(sys.executable, "-m", "benchmarks.large_traces", name, work / f"{name}.part")
        (work / f"{name}.part").rename(trace)
    return trace


def _require_planted(name, source, output):
    report = json.loads(output)
    found = {each["rule"]: each["samples"] for each in report["findings"] if each["severity"] != "note"}
    if found != SHAPES[name].planted or (source == "trace" and report["doubts"]):
        raise SystemExit(
            f"the {source} of {name} does not give its planted faults: {str(found)[:300]}, {report['doubts']}"
        )


def _reading(trace, costs):
    stored = sum(file.stat().st_size for file in trace.rglob("*.arrow"))
    seconds = statistics.median(cost.seconds for cost in costs["reading"])
    return f"{stored / 1e6:,.0f} MB, read in {seconds:.2f} s; planted faults found"


def only_check(name, work, pairs):
    trace = _made(name, work)
    costs = interleave(
        pairs or 1,
        reading=lambda: run(sys.executable, "-c", READ_ALL, trace),
        check=_command("check", trace, "--format", "json"),
    )
    _require_planted(name, "trace", costs["check"][0].output)
    yield _reading(trace, costs)
    yield _line(costs, "check", "reading")


def tenfold(usual, larger, work, pairs):
    """Linear work takes at most ten times as long."""
    commands = {name: _command("check", _made(name, work), "--format", "json") for name in (usual, larger)}
    costs = interleave(pairs or 3, **commands)
    for name in commands:
        _require_planted(name, "trace", costs[name][0].output)
    yield _line(costs, larger, usual)


def large(name, work, pairs):
    trace, shape = _made(name, work), SHAPES[name]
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
    _require_planted(name, "trace", costs["check"][0].output)
    _require_planted(name, "bundle", _command("check", work / "bundle.zip", "--format", "json")().output)
    sizes = ", ".join(f"{file} {(work / file).stat().st_size / 1e6:.2f} MB" for file in ("report.html", "bundle.zip"))
    yield f"{_reading(trace, costs)}; {sizes}"
    yield from (_line(costs, command, "reading") for command in ("check", "python"))
    yield from (_line(costs, command, "check") for command in ("show", "sample", "report", "diff", "bundle"))


SUITES = {
    "check/cold": cold,
    **{f"check/{name}": functools.partial(large, name) for name, shape in SHAPES.items() if not shape.copied},
    **{f"check/{name}": functools.partial(only_check, name) for name in ONLY_CHECKED},
    "check/tenfold-loaders": functools.partial(tenfold, "30-loaders", "300-loaders"),
    "check/tenfold-epochs": functools.partial(tenfold, "100-epochs", "1000-epochs"),
    "check/tenfold-flushes": functools.partial(tenfold, "1000-flushes", "10000-flushes"),
}

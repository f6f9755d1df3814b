"""The promise itself: healthy runs that differ only in their data share the same bundle, report and Markdown."""

import json
import re
import zipfile

import pyarrow as pa
import pytest

from ranktrace_analyzer import Trace
from tests.analyzer.bundling import paired_jobs
from tests.support.commands import ranktrace
from tests.support.forking import record_forked
from tests.support.truth import assert_bundle_agrees

TIMES = ("time", "started", "asked")
WAITS = '<script type="application/json" id="waits">'


def without_key(value, key):
    """Numbers near the bundle's random key become distances from it."""
    if isinstance(value, dict):
        return {name: without_key(own, key) for name, own in value.items() if name not in TIMES}
    if isinstance(value, list):
        return [without_key(own, key) for own in value]
    return f"key{value - key:+}" if type(value) is int and abs(value - key) < 2**20 else value


def read_whole(path):
    """Every value of every file, read without ranktrace, but for times and the random key."""
    files = {}
    with zipfile.ZipFile(path) as opened:
        for name in opened.namelist():
            data = opened.read(name)
            files[name] = json.loads(data) if name.endswith(".json") else pa.ipc.open_file(data).read_all().to_pylist()
    for name in (name for name in files if name.endswith("events.arrow")):
        # A flush gives sizes, which depend on how well the times compress.
        files[name] = [{row["kind"]: json.loads(row["data"])} for row in files[name] if row["kind"] != "flush"]
    key = files["attempt-1/rank-0/events.arrow"][0]["process"]["keyed"]
    for row in (row for name in files if name.endswith("samples.arrow") for row in files[name]):
        row["content"] = row["content"] and (row["content"] - key) % 2**64
    return without_key(files, key)


def without_times(page):
    """Its lines. One holds the data waits, and nothing else: that keeps its shape, and loses its numbers."""
    lines = page.read_text().splitlines()
    return [re.sub(r"\d[\d.e+-]*", "0", line) if line.startswith(WAITS) else line for line in lines]


def shared_forms(job, world, folder):
    folder.mkdir()
    trace = record_forked(paired_jobs.__file__, [job, world], folder)
    report = Trace(trace).check()
    assert report.verdict == "clean", report
    assert_bundle_agrees(Trace(trace), report, folder / "bug.zip")
    forms = read_whole(folder / "bug.zip")
    for name, source in (("trace", trace), ("bundle", folder / "bug.zip")):
        assert ranktrace("report", source, "-o", folder / f"{name}.html").status == 0
        forms[f"report of the {name}"] = without_times(folder / f"{name}.html")
        forms[f"Markdown of the {name}"] = ranktrace("check", source, "--format", "markdown").output.splitlines()
    return forms


@pytest.mark.parametrize("job", paired_jobs.JOBS)
def test_other_data_gives_the_same_bundle_report_and_markdown(job, tmp_path):
    one, other = (shared_forms(job, world, tmp_path / world) for world in paired_jobs.NAMES)
    assert one.keys() == other.keys()
    for name in one:
        assert one[name] == other[name], name


def test_the_comparison_sees_data_that_was_opted_in(tmp_path):
    bundles = []
    for world in paired_jobs.NAMES:
        (folder := tmp_path / world).mkdir()
        trace = record_forked(paired_jobs.__file__, ["next_token", world], folder)
        assert ranktrace("bundle", trace, "-o", folder / "bug.zip", "--text", "all").status == 0
        bundles.append(read_whole(folder / "bug.zip"))
    differing = {name.rpartition("/")[2] for name in bundles[0] if bundles[0][name] != bundles[1][name]}
    assert differing == {"samples.arrow", "sequences.arrow"}

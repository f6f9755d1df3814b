"""Every release opens what the first one wrote. Never record these files again, nor loosen what is asserted here."""

from collections import Counter

import polars as pl
import pytest

from ranktrace_analyzer import Trace, diff
from tests.support.commands import ranktrace
from tests.support.truth import assert_bundle_agrees, named_samples
from traces.cases import FOLDER

TRACE, BUNDLE = FOLDER / "format-1" / "trace", FOLDER / "format-1" / "bundle.zip"
ROWS = {
    "batches": 10,
    "samples": 20,
    "sequences": 20,
    "calls": 10,
    "collectives": 8,
    "values": 32,
    "records": 40,
    "views": 40,
}
EVENTS = {"pass": 4, "pass-end": 4, "tokenizer": 2, "result": 1, "checkpoint": 1, "group": 2, "end": 2}


@pytest.mark.parametrize("path", [TRACE, BUNDLE], ids=["trace", "bundle"])
def test_it_opens_whole_and_gives_its_findings(path, tmp_path):
    trace = Trace(path)
    assert {name: len(trace.table(name).collect()) for name in ROWS} == ROWS
    kinds = Counter(trace.table("events").collect()["kind"])
    assert {kind: kinds[kind] for kind in EVENTS} == EVENTS
    assert trace.table("sequences").select(pl.col("tokens").list.len().sum()).collect().item() == 288
    report = trace.check()
    assert (named_samples(report), report.doubts) == ({"role-order": {7}, "result-order": set(range(13, 19))}, [])
    assert_bundle_agrees(trace, report, tmp_path / "again.zip")


def test_the_trace_keeps_its_text_and_the_bundle_matches_it():
    assert "add 7 1 ?" in " ".join(ranktrace("show", TRACE, "--sample", "chat-7").output.split())
    assert diff(TRACE, BUNDLE).differences == []

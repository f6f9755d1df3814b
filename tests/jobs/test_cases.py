"""Runs every job in cases.toml on real ranks, and checks its trace and its bundle against the truth."""

import shlex
from pathlib import Path

import pytest

from ranktrace_analyzer import Trace
from tests.support.forking import record_forked
from tests.support.truth import assert_bundle_agrees, assert_truth
from traces.cases import tomllib

FOLDER = Path(__file__).parent
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())["case"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_verdict_is_the_truth(case, tmp_path):
    script, *arguments = shlex.split(case["run"])
    trace = Trace(record_forked(FOLDER / script, arguments, tmp_path, case.get("crashes", False)))
    report = trace.check()
    assert_truth(report, case["finds"], case.get("allows", ()), case.get("samples"), case.get("passes", ()))
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")

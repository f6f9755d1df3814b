"""Runs every job in cases.toml on real ranks, and checks its trace and its bundle against the truth."""

import shlex
import tomllib
from pathlib import Path

import pytest

from ranktrace_analyzer import Trace
from tests.support.disguises import all_at_once, as_on_a_gpu
from tests.support.forking import record_forked
from tests.support.truth import assert_bundle_agrees, assert_not_deceived, assert_truth

FOLDER = Path(__file__).parent
CASES = tomllib.loads((FOLDER / "cases.toml").read_text())["case"]


def checked(case, folder, **options):
    script, *arguments = shlex.split(case["run"])
    trace = Trace(record_forked(FOLDER / script, arguments, folder, case.get("crashes", False), **options))
    return trace, trace.check()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_verdict_is_the_truth(case, tmp_path):
    trace, report = checked(case, tmp_path)
    pins = case.get("passes", ()), case.get("skips", ())
    assert_truth(report, case["finds"], case.get("allows", ()), case.get("samples"), *pins)
    assert_bundle_agrees(trace, report, tmp_path / "bundle.zip")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_disguise_makes_no_pass_and_no_finding(case, tmp_path):
    _, report = checked(case, tmp_path, disguise=all_at_once)
    assert_not_deceived(report, case["finds"], case.get("allows", ()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_copying_and_prefetching_change_no_verdict(case, tmp_path):
    _, report = checked(case, tmp_path, disguise=as_on_a_gpu)
    assert_truth(report, case["finds"], case.get("allows", ()), case.get("samples"))


def test_every_healthy_case_pins_a_rule():
    assert not [case["name"] for case in CASES if not (case["finds"] or case.get("passes") or case.get("skips"))]

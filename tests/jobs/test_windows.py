"""Any window of a run on real ranks holds that run's rows, names them as it does, and raises no alarm of its own."""

import functools
import random

import polars as pl
import pytest

from ranktrace_analyzer import Trace
from ranktrace_analyzer.derived.loaders.epochs import epochs
from tests.support.forking import record_forked
from tests.support.scenarios import JOBS
from tests.support.truth import assert_bundle_agrees, named_samples, passed_rules

FAULTS = {
    "busy": set(),
    "steps_drift_apart": set(),
    "round_after_round": set(),
    "faults_in_turn": {"duplicate-samples", "frozen-shuffle", "result-duplicates"},
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return functools.cache(lambda name: record_forked(JOBS / "windows.py", [name], tmp_path_factory.mktemp(name)))


def labels(trace):
    return {(rank, each.id): epoch.label for epoch in epochs(trace.run) for rank, each in epoch.passes.items()}


def windows(name, last):
    chance = random.Random(name)
    firsts = chance.sample(range(2, last), 5)
    return [f":{firsts[0]}", f"{firsts[0]}:", *(f"{first}:{first + chance.choice([0, 2, 7])}" for first in firsts[1:])]


@pytest.mark.parametrize("name", FAULTS)
def test_a_windows_faults_are_among_the_runs(recorded, name):
    whole = Trace(recorded(name))
    report, updates = whole.check(), whole.run.table("updates")
    assert named_samples(report).keys() == FAULTS[name], report
    known = {finding.rule for finding in report.findings if finding.severity != "note" or finding.cause}
    for steps in windows(name, updates["step"].max()):
        window = Trace(whole.path, steps=steps)
        found = window.check()
        assert named_samples(found).keys() <= known and not found.doubts, f"{steps}\n{found}"
        inside = pl.col("step").is_between(window.steps.start, window.steps.stop, "left")
        assert window.run.table("updates").equals(updates.filter(inside)), steps
        assert labels(window).items() <= labels(whole).items(), steps


def test_a_step_holds_the_batches_that_it_used_and_not_those_read_ahead(recorded):
    window = Trace(recorded("busy"), steps="8:9")
    assert window.run.table("batches", "batch").filter(rank=1)["batch"].to_list() == [2, 3, 4, 5]
    assert window.table("samples").collect().height == 3 * 4 * 4
    assert set(labels(window).values()) == {"epoch 2"}


def test_only_what_lies_inside_is_passed(recorded):
    needs_more = {"dropped-samples", "frozen-shuffle", "result-order", "crash", "train-eval-leak"}
    assert needs_more <= passed_rules(Trace(recorded("busy")).check())
    passed = passed_rules(Trace(recorded("busy"), steps="8:9").check())
    assert {"duplicate-samples", "collective-mismatch", "non-finite"} <= passed and not needs_more & passed
    passed = passed_rules(Trace(recorded("busy"), steps="7:18").check())
    assert needs_more - passed == {"crash", "train-eval-leak"}


@pytest.mark.parametrize(
    "steps, rule, words",
    [
        ("10:15", "duplicate-samples", "in epoch 2"),
        ("17:28", "frozen-shuffle", "epochs 3 and 4"),
        ("33:34", "result-duplicates", "21 saved predictions"),
    ],
)
def test_a_fault_is_found_in_its_steps_and_in_their_bundle(recorded, tmp_path, steps, rule, words):
    window = Trace(recorded("faults_in_turn"), steps=steps)
    report = window.check()
    (finding,) = report.faults
    assert finding.rule == rule and words in finding.message
    assert finding.notes[-1] == f"only steps {steps.replace(':', '-')} were read"
    assert_bundle_agrees(window, report, tmp_path / "bundle.zip")


def test_half_of_a_frozen_pair_of_epochs_is_not_passed(recorded):
    report = Trace(recorded("faults_in_turn"), steps="21:28").check()
    assert report.verdict == "clean" and "frozen-shuffle" not in passed_rules(report)

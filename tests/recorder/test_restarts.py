"""Checkpoints of every kind, the steps after a resume, and one account of a run across its restarts."""

import pytest

from ranktrace_analyzer.showing.overview import overview
from tests.recorder.harness import assert_clean, passed
from tests.support.recorded import bundled


def steps_of(trace):
    return trace.run.table("updates", "kind", "step").filter(kind="step")["step"].to_list()


@pytest.mark.parametrize("how", ["torch", "save", "async_save", "safetensors"])
def test_a_resume_goes_on_from_its_checkpoints_step(lab, how):
    for number, steps in enumerate((5, 7)):
        lab.fork("resumed:part", how, number, steps).finish()
    assert "resume-replay" in passed(assert_clean(lab.trace()))
    assert steps_of(lab.trace()) == steps_of(bundled(lab.trace())) == list(range(6, 13))


def test_an_optimizers_own_count_numbers_the_steps_with_no_earlier_trace(lab):
    lab.fork("resumed:adam", False, trace=None).finish()
    lab.fork("resumed:adam", True).finish()
    assert steps_of(lab.trace()) == [6, 7, 8, 9, 10]


def test_three_starts_make_one_epoch(lab):
    for number, steps in enumerate((5, 3, 4)):
        lab.fork("resumed:part", "torch", number, steps).finish()
    report = assert_clean(lab.trace())
    assert report.seen[-1] == "an epoch across 2 resumes: 48 of 48 samples trained, none twice, none left out"
    assert overview(lab.trace().run)["across restarts"][:3] == [
        ("start 1", "steps 1-5; step 6 came after the checkpoint, and was given up"),
        ("start 2", "steps 6-8; step 9 came after the checkpoint, and was given up"),
        ("start 3", "steps 9-12"),
    ]


def test_a_second_resume_that_forgets_the_first(lab):
    """The third start goes back to sample 8, and so over samples that only the first had trained."""
    for number, steps in enumerate((5, 2, 2)):
        lab.fork("resumed:part", "torch", number, steps, "afresh").finish()
    (finding,) = lab.trace().check().faults
    assert (finding.rule, finding.samples) == ("resume-replay", list(range(8, 20)))
    assert "12 more than once (8-19)" in overview(lab.trace().run)["across restarts"][-1][1]

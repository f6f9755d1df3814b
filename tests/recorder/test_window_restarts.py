"""A window's steps are those of the loss curve, also where a resumed job counts afresh."""

import pytest

from ranktrace_analyzer import RanktraceError, Trace


def test_steps_count_on_through_two_resumes(lab):
    """The third start goes back to sample 8, and so over samples that the first had trained."""
    for number, steps in enumerate((5, 2, 4)):
        lab.fork("resumed:part", "torch", number, steps, "afresh").finish()
    folder = lab.folder / "trace"
    later = Trace(folder, steps="9:10")
    assert later.run.table("updates", "kind", "step").filter(kind="step")["step"].to_list() == [9, 10]
    assert later.run.table("samples", "sample")["sample"].to_list() == list(range(12, 20))
    assert not later.check().findings
    assert [finding.rule for finding in Trace(folder, steps="8:10").check().faults] == ["resume-replay"]
    assert Trace(folder, steps="2:3", run=1).check().verdict == "clean"
    with pytest.raises(RanktraceError, match="from step 8 to step 12; --run picks another"):
        Trace(folder, steps="2:3")

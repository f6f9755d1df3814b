"""Records one scenario of a script in tests/jobs, and checks its trace and its bundle against what is true of it."""

from pathlib import Path

from ranktrace_analyzer import Trace
from tests.support.forking import record_forked
from tests.support.truth import assert_bundle_agrees, assert_truth

JOBS = Path(__file__).parents[1] / "jobs"


def checked(script, name, folder, finds=(), crashes=False, **truth):
    trace = Trace(record_forked(JOBS / f"{script}.py", [name], folder, crashes))
    report = trace.check()
    assert_truth(report, finds, **truth)
    assert_bundle_agrees(trace, report, folder / "bundle.zip")
    return trace, report


def only_fault(report):
    (finding,) = report.faults
    return finding


def findings_of(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]

"""Records a job in this process, and reads its rows back."""

import contextlib

import torch

import ranktrace
from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from ranktrace_analyzer.derived.tokens.strips import fetch_rows
from tests.support.truth import assert_bundle_agrees


def record(folder, job, raises=None, **options) -> Trace:
    with contextlib.suppress(*filter(None, [raises])), ranktrace.start(folder / "trace", **options):
        job()
    return Trace(folder / "trace")


def checked(folder, job):
    """The report on a seeded job, whose default bundle must agree with it."""
    torch.manual_seed(0)
    trace = record(folder, job)
    report = trace.check()
    assert_bundle_agrees(trace, report, folder / "bundle.zip")
    return report


def bundled(trace) -> Trace:
    path = trace.path.with_name("bundle.zip")
    write_bundle(trace, path)
    return Trace(path)


def rows_in_order(trace):
    """Each row of the first pass, on its own."""
    batches = trace.run.table("batches", "pass_id", "batch").filter(pass_id=0)["batch"]
    return [rows for batch in batches for rows in fetch_rows(trace.run, 0, 0, batch=batch)]


def faults(trace) -> dict:
    return {finding.rule: finding for finding in trace.check().faults}


def reason(trace, rule) -> str:
    (result,) = trace.check(select=rule).rules
    return f"{result.status}: {result.reason}"

"""Compares a report with what is known to be true of a run."""

from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES

MAY_NEED_VALUES = {"result-duplicates", "result-missing", "result-order", "train-eval-leak", "token-out-of-range"}


def named_samples(report):
    """For each rule with an error or a warning, the samples that it names."""
    named = {}
    for finding in report.faults:
        named.setdefault(finding.rule, set()).update(finding.samples)
    return named


def passed_rules(report):
    return {result.rule for result in report.rules if result.status == "passed"}


def assert_truth(report, finds, allows=(), samples=None, passes=()):
    """An entry of `finds` may give choices, as in `a|b`."""
    assert not [result for result in report.rules if result.broke], report
    named, wanted = named_samples(report), [set(choice.split("|")) for choice in finds]
    assert all(rules & named.keys() for rules in wanted), report
    assert named.keys() <= set(allows).union(*wanted), report
    assert set(passes) <= passed_rules(report) | named.keys(), report
    assert report.verdict == ("faults" if named else "clean"), report
    if samples is not None:
        assert set().union(*(named.get(rule, ()) for rule in wanted[0])) == set(samples), report


def gist(report):
    return [(each.rule, each.severity, each.ranks, each.samples, each.count) for each in report.faults]


def assert_bundle_agrees(trace, report, path):
    """It gives the same faults, and passes the same rules, but for those that say that they need the trace."""
    write_bundle(trace, path)
    again = Trace(path).check()
    assert (again.verdict, gist(again)) == (report.verdict, gist(report)), again
    need_values = {result.rule for result in again.rules if NEEDS_VALUES in result.unchecked}
    assert need_values <= MAY_NEED_VALUES, again
    assert passed_rules(report) - need_values <= passed_rules(again) <= passed_rules(report), again

"""Compares a report with what is known to be true of a run."""

from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES

MAY_NEED_VALUES = {
    *("result-duplicates", "result-missing", "result-order", "train-eval-leak", "token-out-of-range"),
    *("loss-spike", "contrastive-targets", "metric-reduction", "mixture-shares", "random-evaluation"),
}


def named_samples(report):
    """For each rule with an error or a warning, the samples that it names."""
    named = {}
    for finding in report.faults:
        named.setdefault(finding.rule, set()).update(finding.samples)
    return named


def rules_that(status, report):
    return {result.rule for result in report.rules if result.status == status}


def passed_rules(report):
    return rules_that("passed", report)


def assert_equal(found, expected, what, report):
    assert found == expected, f"{what}: {found}, and not {expected}\n{report}\n{reasons(report, found, expected)}"


def reasons(report, *rules):
    wanted = {rule for own in rules if isinstance(own, set) for rule in own}
    return "\n".join(f"{each.rule} {each.status}: {each.reason}" for each in report.rules if each.rule in wanted)


def assert_truth(report, finds, allows=(), samples=None, passes=(), skips=(), inconclusive=False):
    """An entry of `finds` may give choices, as in `a|b`."""
    assert_equal({result.rule for result in report.rules if result.broke}, set(), "broke", report)
    named, wanted = named_samples(report), [set(choice.split("|")) for choice in finds]
    assert_equal([rules for rules in wanted if not rules & named.keys()], [], "missed", report)
    assert_equal(named.keys() - set(allows).union(*wanted), set(), "false alarms", report)
    assert_equal(set().union(*wanted) & passed_rules(report), set(), "false passes", report)
    assert_equal(set(passes) - passed_rules(report) - named.keys(), set(), "did not pass", report)
    assert_equal(set(skips) - rules_that("skipped", report), set(), "was not skipped", report)
    otherwise = "inconclusive" if inconclusive else "clean"
    assert_equal(report.verdict, "faults" if named else otherwise, "verdict", report)
    if samples is not None:
        assert_equal(set().union(*(named.get(rule, ()) for rule in wanted[0])), set(samples), "samples", report)
    assert_claims_are_counted(report)
    assert report.verdict != "clean" or len(str(report).splitlines()) <= 15, report


def assert_not_deceived(report, finds, allows=()):
    """Of a disguised job. A fault may be missed, if its rule says why. It is never passed, and nothing new is found."""
    assert_equal({result.rule for result in report.rules if result.broke}, set(), "broke", report)
    named, wanted = named_samples(report), [set(choice.split("|")) for choice in finds]
    assert_equal(named.keys() - set(allows).union(*wanted), set(), "false alarms", report)
    assert_equal(set().union(*wanted) & passed_rules(report), set(), "false passes", report)
    explained = {result.rule for result in report.rules if result.status == "skipped" and result.reason}
    assert_equal([rules for rules in wanted if not rules & (named.keys() | explained)], [], "missed", report)
    assert_claims_are_counted(report)


def assert_claims_are_counted(report):
    claims = [(result.rule, each) for result in report.rules for each in result.coverage]
    assert not [(rule, each) for rule, each in claims if not 0 < (each.checked or 0) <= (each.of or 0)]


def gist(report):
    return [(each.rule, each.severity, each.ranks, each.samples, each.count) for each in report.faults]


def assert_bundle_agrees(trace, report, path):
    """It gives the same faults, and passes the same rules, but for those that say that they need the trace."""
    write_bundle(trace, path)
    again = Trace(path).check()
    assert_equal((again.verdict, gist(again)), (report.verdict, gist(report)), "the bundle's faults", again)
    need_values = {result.rule for result in again.rules if NEEDS_VALUES in result.unchecked}
    assert_equal(need_values - MAY_NEED_VALUES, set(), "need values", again)
    assert_equal(passed_rules(again) - passed_rules(report), set(), "only the bundle passes", report)
    assert_equal(passed_rules(report) - need_values - passed_rules(again), set(), "only the trace passes", again)

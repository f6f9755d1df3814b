import json
import subprocess
import sys

import polars as pl
import pytest

from ranktrace_analyzer import Finding, Trace, Verified, rule
from ranktrace_analyzer.rules import built_in_rules
from tests.support.commands import assert_refused, ranktrace
from traces.cases import FOLDER

BROKEN, FIXED = (FOLDER / "padded-gather" / f"{name}.zip" for name in ("broken", "fixed"))


def as_json(*arguments):
    result = ranktrace("check", *arguments, "--format", "json")
    return result.status, json.loads(result.output)


def test_json_has_the_documented_fields():
    status, report = as_json(BROKEN)
    finding = report["findings"][0]
    assert (status, report["verdict"]) == (1, "faults")
    wanted = {"rule": "result-duplicates", "severity": "error", "dataset": "eval", "count": 3, "samples": [0, 4, 8]}
    assert {key: finding[key] for key in wanted} == wanted and finding["message"] and finding["ranks"]
    assert {each["rule"] for each in report["rules"]} == built_in_rules().keys()
    assert all(each["reason"] for each in report["rules"] if each["status"] != "failed")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([FIXED], 0),
        ([FIXED, "--require", "result-order"], 0),
        ([FIXED, "--require", "role-order"], 3),
        ([FIXED, "--select", "role-order"], 3),
        ([BROKEN, "--select", "crash,dropped-samples"], 0),
        ([BROKEN, "--ignore", "result-duplicates"], 1),
        ([BROKEN, "--ignore", "result-duplicates", "--ignore", "result-missing", "--ignore", "result-order"], 0),
        ([BROKEN, "--format", "yaml"], 2),
    ],
)
def test_exit_status(arguments, status):
    assert ranktrace("check", *arguments).status == status


def test_bad_requests_name_their_cause():
    assert_refused(ranktrace("check", FIXED, "--select", "role-ordre"), "Did you mean role-order?")
    assert_refused(ranktrace("check", FIXED, "--layout", "dp=4,tp=2"), "the layout has 8 ranks, and the run has 3")
    assert_refused(ranktrace("check", FIXED, "--run", 2), "there is no run 2")
    assert_refused(ranktrace("show", FIXED, "--sample", 99), "sample 99 was not delivered")
    assert_refused(ranktrace("bundle", FIXED, "-o", BROKEN), "add --force")


def test_command_that_uses_no_torch_is_inconclusive(tmp_path):
    subprocess.run([sys.executable, "-m", "ranktrace_analyzer", "record", "-o", tmp_path, sys.executable, "-c", ""])
    assert ranktrace("check", tmp_path).status == 3
    assert as_json(tmp_path) == (3, {**as_json(tmp_path)[1], "verdict": "inconclusive", "findings": []})


@pytest.mark.parametrize("name", built_in_rules())
def test_every_rule_explains_itself(name):
    output = ranktrace("explain", name).output
    assert all(title in output for title in ("What it checks", "Usual causes", "How to fix it", "What it leaves alone"))
    assert f"{name} " in ranktrace("explain").output


def test_rule_that_raises_stops_no_other_and_is_no_pass():
    @rule
    def fragile(run):
        yield Verified("so far so good")
        raise ZeroDivisionError("oops")

    report = Trace(FIXED).check(rules=[fragile])
    results = {result.rule: result for result in report.rules}
    assert (results["fragile"].status, results["result-order"].status) == ("skipped", "passed")
    assert (report.verdict, report.exit_code) == ("inconclusive", 2)
    assert "ZeroDivisionError: oops" in str(report)


def test_rule_of_the_users_own():
    @rule
    def late_samples(run):
        late = run.table("samples", "sample").filter(pl.col("sample") >= 18)
        yield Finding("too late", "warning", samples=late["sample"], ranks=late["rank"].to_list())

    (finding,) = Trace(FIXED).check(rules=[late_samples]).faults
    assert (finding.rule, finding.samples, finding.count) == ("late-samples", [18, 19], 2)


def test_tables_are_lazy_frames():
    samples = Trace(BROKEN).table("samples")
    assert isinstance(samples, pl.LazyFrame)
    counts = samples.filter(pl.col("sample") == 4).group_by("rank").len().sort("rank").collect()
    assert counts.rows() == [(0, 1), (2, 2)]
    assert samples.select(pl.len()).collect().item() == 30 and len(samples.head(7).collect()) == 7
    assert Trace(BROKEN).table("sequences").collect().is_empty()

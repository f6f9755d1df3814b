"""A bundle gives the findings that rest on values without holding them, and tells keys from indices and fields."""

import json
import zipfile
from pathlib import Path

import polars as pl
import pytest

from ranktrace.format.tables import TABLES
from ranktrace_analyzer import Trace
from tests.support.commands import ranktrace
from tests.support.forking import record_forked
from tests.support.truth import assert_bundle_agrees, named_samples
from traces.cases import FOLDER


def recorded(job, folder, **options):
    trace = record_forked(Path(__file__).with_name("faulty_jobs.py"), [job], folder, **options)
    report = Trace(trace).check()
    assert_bundle_agrees(Trace(trace), report, folder / "bug.zip")
    return trace, report


def everything_shared(folder):
    """The bundle's tables and manifest, and the report and Markdown of the trace, as one text."""
    bundle = Trace(folder / "bug.zip")
    tables = [str(bundle.table(name).collect().rows()) for name in TABLES]
    with zipfile.ZipFile(folder / "bug.zip") as opened:
        manifest = opened.read("bundle.json").decode()
    assert ranktrace("report", folder / "trace", "-o", folder / "report.html").status == 0
    markdown = ranktrace("check", folder / "trace", "--format", "markdown").output
    return "".join([*tables, manifest, (folder / "report.html").read_text(), markdown])


def test_a_finding_that_compares_samples_is_carried_and_says_so(tmp_path):
    _, report = recorded("leak", tmp_path)
    assert named_samples(report) == {"train-eval-leak": set(range(16, 32))}
    bundle = Trace(tmp_path / "bug.zip")
    contents = bundle.table("samples").select("pass_id", "content").collect()
    trained, evaluated = (set(contents.filter(pl.col("pass_id") == own)["content"]) for own in (0, 2))
    assert len(trained) == 64 and len(evaluated) == 32 and not trained & evaluated
    (finding,) = json.loads(ranktrace("check", bundle.path, "--format", "json").output)["findings"]
    assert finding["carried"] and not report.faults[0].carried
    assert "holds too little to show it again" in ranktrace("check", bundle.path).output

    assert ranktrace("bundle", bundle.path, "-o", tmp_path / "again.zip").status == 0
    assert ranktrace("check", tmp_path / "again.zip").output == ranktrace("check", bundle.path).output


def test_record_numbers_are_no_indices_but_still_find_their_sample_in_the_trace(tmp_path):
    trace, report = recorded("by_record", tmp_path)
    assert report.verdict == "clean", report
    assert "2 deliveries" in ranktrace("show", trace, "--sample", 70_413_978).output
    assert "70413" not in everything_shared(tmp_path).replace(",", "")


def test_a_failed_fetch_shares_neither_its_key_nor_its_locals(tmp_path):
    trace, report = recorded("absent_record", tmp_path, crashes=True)
    assert named_samples(report) == {"crash": set()} and "70421794" in str(report)
    (failure, *_) = Trace(trace).run.events("failure")
    assert "61234" in json.dumps(failure) and '"length": 137' in json.dumps(failure)
    shared = everything_shared(tmp_path)
    assert "KeyError" in shared and not any(value in shared for value in ("70421794", '"age"', '"visits"'))


@pytest.mark.parametrize("job, rules", [("keyed_by_patient", set()), ("field_goes_missing", {"batch-schema"})])
def test_keys_that_are_data_may_change_and_fields_may_not(job, rules, tmp_path):
    _, report = recorded(job, tmp_path)
    assert {finding.rule for finding in report.findings} == rules
    shared = everything_shared(tmp_path)
    assert "Patient" not in shared and ("dosage" in shared) == bool(rules)


def test_a_bundle_of_format_1_loses_its_patterns_when_it_is_bundled_again(tmp_path):
    def digests(path):
        return set(Trace(path).table("sequences").select("digest").collect()["digest"])

    old = FOLDER / "format-1" / "bundle.zip"
    assert ranktrace("bundle", old, "-o", tmp_path / "new.zip").status == 0
    assert len(digests(old)) > 1 and digests(tmp_path / "new.zip") == {0}
    assert Trace(old).run.has_values and not Trace(tmp_path / "new.zip").run.has_values

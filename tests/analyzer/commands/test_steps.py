"""`--steps` on every command that takes it."""

import json
import zipfile

import pytest
import torch
import torch.nn.functional as F

from ranktrace.format.events import Gap, TokenCap
from ranktrace.runtime import state
from ranktrace_analyzer import RanktraceError, Trace
from tests.support.commands import assert_refused, ranktrace
from tests.support.recorded import record

SPIKE, MASKED = 25, 45  # steps, and each has the sample before its number


def train():
    """A batch with no target also makes the loss NaN, and the weights survive that."""
    torch.manual_seed(0)
    ids = torch.randint(3, 20, (60, 12))
    rows = [{"input_ids": row, "labels": row.clone()} for row in ids]
    rows[MASKED - 1]["labels"][:] = -100
    rows[SPIKE - 1]["input_ids"][1:] = rows[SPIKE - 1]["labels"][1:] = 20 + ids[SPIKE - 1, 1:]
    model = torch.nn.Sequential(torch.nn.Embedding(40, 4), torch.nn.Linear(4, 40))
    model[1].bias.data[20:] = -20
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for batch in torch.utils.data.DataLoader(rows, 1):
        F.cross_entropy(model(batch["input_ids"])[0, :-1], batch["labels"][0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record(tmp_path_factory.mktemp("steps"), train).path


@pytest.mark.parametrize(
    "steps, found",
    [
        ("45:45", {"masked-labels": [44], "non-finite": []}),
        ("12:30", {"loss-spike": [24]}),
        (":20", {}),
        ("46:", {}),
        (range(30, 45), {}),
    ],
)
def test_a_window_gives_the_findings_that_lie_in_it(trace, steps, found):
    report = Trace(trace, steps=steps).check()
    assert {finding.rule: finding.samples for finding in report.findings}.keys() == found.keys(), report
    assert all(set(found[each.rule]) <= set(each.samples) for each in report.findings)


def test_every_output_names_the_window(trace, tmp_path):
    clean = ranktrace("check", trace, "--steps", "30:40")
    assert clean.status == 0 and "clean: no findings in steps 30-40;" in clean.output and "11 steps" in clean.output
    assert (
        json.loads(ranktrace("check", trace, "--steps", ":9", "--format", "json").output)["steps"]
        == "the steps up to 9"
    )
    assert "in the steps from 50 on" in ranktrace("check", trace, "--steps", "50:", "--format", "markdown").output
    assert ranktrace("show", trace, "--steps", "30:40").output.startswith("only steps 30-40\n")
    assert "among 11 samples" in ranktrace("show", trace, "--steps", "30:40", "--worst").output
    assert ranktrace("report", trace, "--steps", "30:40", "-o", tmp_path / "page.html").status == 0
    assert "no findings in steps 30-40" in (tmp_path / "page.html").read_text()


def test_a_bundle_of_a_window_says_so_and_holds_no_other_step(trace, tmp_path):
    made = ranktrace("bundle", trace, "--steps", "40:50", "-o", tmp_path / "part.zip", "--losses")
    assert "it holds only steps 40-50" in made.output
    assert ranktrace("bundle", tmp_path / "part.zip", "-o", tmp_path / "again.zip", "--losses").status == 0
    for name in ("part.zip", "again.zip"):
        bundle = Trace(tmp_path / name)
        assert bundle.table("samples").collect()["sample"].to_list() == list(range(39, 50))
        assert sorted(bundle.table("losses").collect()["step"]) == list(range(40, 51))
        checked = ranktrace("check", tmp_path / name).output
        assert "[masked-labels]" in checked and "in steps 40-50" in checked and "crash: the run's end" in checked
    assert_refused(ranktrace("check", tmp_path / "part.zip", "--steps", "41:42"), "only a part of its run")


def test_a_whole_bundle_can_be_cut(trace, tmp_path):
    assert ranktrace("bundle", trace, "-o", tmp_path / "whole.zip").status == 0
    assert not Trace(tmp_path / "whole.zip", steps="30:40").check().findings
    report = Trace(tmp_path / "whole.zip", steps="40:50").check()
    assert [finding.rule for finding in report.findings] == ["masked-labels"]
    assert next(result.status for result in report.rules if result.rule == "non-finite") == "skipped"


def test_steps_that_were_given_up_make_only_their_own_window_inconclusive(tmp_path):
    def job():
        train()
        for event in (Gap("writer", "ENOSPC", 3), Gap("writer", "ENOSPC", 3, 5), TokenCap(100, 50)):
            state.recording.event(event)

    path = record(tmp_path, job).path
    doubts = [" ".join(Trace(path, steps=steps).check().doubts) for steps in ("4:9", "30:40", "50:55")]
    assert (
        "gap" in doubts[0]
        and not doubts[1]
        and doubts[2].startswith("token storage reached its cap, so tokens from step 50")
    )


def test_a_damaged_window_in_a_bundle_is_refused(trace, tmp_path):
    assert ranktrace("bundle", trace, "--steps", "40:50", "-o", tmp_path / "part.zip").status == 0
    with zipfile.ZipFile(tmp_path / "part.zip") as archive:
        archive.extractall(tmp_path / "part")
    manifest = tmp_path / "part" / "bundle.json"
    manifest.write_text(manifest.read_text().replace('"start": 40', '"start": "40"'))
    assert_refused(ranktrace("check", tmp_path / "part"), "its window of steps cannot be read")


@pytest.mark.parametrize(
    "arguments, reason",
    [
        *((["check", "--steps", text], "is no window of steps") for text in ("5", ":", "a:b", "-1:4", "1:2:3", "")),
        (["check", "--steps", "9:8"], "ends before it begins"),
        (["check", "--steps", "70:80"], "nothing in steps 70-80: it goes from step 1 to step 60"),
        (["show", "--steps", "5:9", "--sample", "30"], "not delivered in these steps"),
        (["show", "--steps", "5:9", "--step", "30"], "the steps that were read run from 5 to 9"),
    ],
)
def test_bad_usage(trace, arguments, reason):
    assert_refused(ranktrace(*arguments, trace), reason)


@pytest.mark.parametrize("steps", [range(5, 5), range(1, 9, 2), range(-3, 4), (1, 5)])
def test_a_range_that_is_no_window(trace, steps):
    with pytest.raises(RanktraceError, match="no window of steps"):
        Trace(trace, steps=steps)

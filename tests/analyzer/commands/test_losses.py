"""Asking why: `show`, `diff`, and what is shared of losses."""

import json
import zipfile

import pytest
from torch.utils.data import DataLoader

from ranktrace_analyzer import diff
from tests.support.commands import assert_refused, ranktrace
from tests.support.counting import Counter, counting, fit, next_token_loss
from tests.support.recorded import record


def trained(folder, noisy=(), batch_size=4, accumulate=1, rate=0.05, epochs=1):
    loader = DataLoader(counting(200, noisy), batch_size)
    batches = (batch for _ in range(epochs) for batch in loader)
    return record(folder, lambda: fit(Counter(), batches, next_token_loss, accumulate, rate)).path


@pytest.fixture(scope="module")
def spiking(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("spiking"), noisy=[141], accumulate=2, epochs=2)


def row_after(output, heading):
    return output.partition(heading)[2].splitlines()[2].split()


def test_a_step_ranks_its_samples_by_their_share(spiking):
    output = ranktrace("show", spiking, "--step", 18).output
    *name, rank, batch, share, _, positions = row_after(output, "share of the step's loss")
    assert (name, rank, batch, positions) == (["1.", "sample", "141"], "0", "35", "20") and float(share[:-1]) > 99
    assert "gradient norm" in output and "\nsample 141\n" in output


def test_a_sample_has_a_loss_at_each_visit(spiking):
    visits = [line.split() for line in ranktrace("show", spiking, "--sample", 141).output.splitlines()[2:4]]
    assert [visit[4] for visit in visits] == ["18", "43"] and float(visits[0][-1]) > float(visits[1][-1]) > 1


def test_the_worst_sample_is_the_noise_and_not_the_first_that_was_read(spiking):
    output = ranktrace("show", spiking, "--worst").output
    first, second = (line.split() for line in output.splitlines()[2:4])
    assert (first[2], first[4]) == ("141", "2") and float(first[3]) > 10 * float(second[3])
    assert "only one of" in ranktrace("show", spiking, "--worst", "--step", 1).errors


def test_losses_are_shared_only_when_asked_for(spiking, tmp_path):
    for name, options in (("default", []), ("losses", ["--losses"])):
        said = ranktrace("bundle", spiking, "-o", tmp_path / f"{name}.zip", *options).output
        ranktrace("report", spiking, "-o", tmp_path / f"{name}.html", *options)
        with zipfile.ZipFile(tmp_path / f"{name}.zip") as opened:
            has_table = any(path.endswith("losses.arrow") for path in opened.namelist())
        shown = (tmp_path / f"{name}.html").read_text("utf-8"), ranktrace("check", tmp_path / f"{name}.zip").output
        assert {has_table, "With --losses" in said, *("loss jumps" in text for text in shown)} == {bool(options)}
    assert_refused(ranktrace("show", tmp_path / "default.zip", "--worst"), "--losses")
    assert row_after(ranktrace("show", tmp_path / "losses.zip", "--worst").output, "highest")[2] == "141"
    assert "loss jumps" not in ranktrace("check", tmp_path / "losses.zip", "--format", "markdown").output


def test_diff_says_whether_the_data_had_parted_before_the_losses(tmp_path):
    base = trained(tmp_path / "base")
    split = diff(base, trained(tmp_path / "split", batch_size=2, accumulate=2))
    assert split.losses is None and "the losses agree within 1% in 50 steps" in split.same

    noisy = diff(base, trained(tmp_path / "noisy", noisy=[141]))
    assert (noisy.losses.step, noisy.losses.data_step, noisy.verdict) == (36, 36, "different")

    result = ranktrace("diff", base, trained(tmp_path / "faster", rate=0.1), "--format", "json")
    losses = json.loads(result.output)["losses"]
    assert (result.status, losses["step"], losses["data_step"]) == (0, 2, None) and "had not parted" in losses[
        "message"
    ]

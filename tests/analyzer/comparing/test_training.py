"""Training runs, recorded for real."""

import json
import shutil

import pytest
import torch

from ranktrace_analyzer import Trace, diff
from ranktrace_analyzer.bundling.bundle import write_bundle
from tests.analyzer.comparing.training_job import pad, samples_of_step, train
from tests.support.commands import assert_refused, ranktrace

SAMPLE = samples_of_step(3)[5]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"))


def aspects(comparison):
    return {each.aspect: each.samples for each in comparison.differences}


def bundled(trace, path):
    write_bundle(Trace(trace), path)
    return path


def other_token(rows):
    rows[SAMPLE]["input_ids"][1] = 499


def other_mask(rows):
    rows[SAMPLE]["labels"][4] = -100


def shorter(rows):
    rows[SAMPLE] = {name: value[:-1] for name, value in rows[SAMPLE].items()}


def packed(rows):
    joined = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    return {name: value[:48].reshape(2, -1) for name, value in joined.items()}


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_same_steps_on_any_number_of_ranks_are_equal(base, tmp_path, ranks):
    result = ranktrace("diff", base, other := train(tmp_path, ranks))
    assert result.status == 0 and "each of 12 steps has the same samples" in result.output
    assert "the tokens of 48 samples" in result.output and "Not compared" not in result.output
    settings = {each.name: (each.a, each.b) for each in diff(base, other).settings}
    assert settings.get("ranks") == ((1, ranks) if ranks > 1 else None)


def test_it_names_the_step_at_which_the_order_parts(base, tmp_path):
    result = ranktrace("diff", base, train(tmp_path, 2, seeds=(0, 5)), "--format", "json")
    found = json.loads(result.output)
    assert (result.status, found["verdict"], found["first_step"]) == (1, "different", 7)
    (difference,) = found["differences"]
    assert {*difference["samples"]} == {*samples_of_step(1, 1)} ^ {*samples_of_step(1, 5)}


@pytest.mark.parametrize(("edit", "aspect", "position"), [(other_token, "tokens", 1), (other_mask, "masks", 4)])
def test_one_changed_sample_is_named_with_its_step_and_position(base, tmp_path, edit, aspect, position):
    comparison = diff(base, train(tmp_path, 4, edit))
    assert aspects(comparison) == {aspect: [SAMPLE]} and comparison.first_step == 3
    assert f"^ position {position}" in repr(comparison) and repr(comparison).endswith("the runs part at step 3")


def test_a_changed_type_is_a_difference_of_structure(base, tmp_path):
    train(tmp_path, collate=lambda rows: (batch := pad(rows)) | {"attention_mask": batch["attention_mask"].bool()})
    (difference,) = diff(base, tmp_path).differences
    assert difference.evidence[0].rows["attention_mask"] == ["int64, 2-d", "bool, 2-d"]


def test_a_shorter_run_differs_where_it_ends(base, tmp_path):
    comparison = diff(base, train(tmp_path, last_step=4))
    assert comparison.first_step == 5 and "B has ended before step 5" in repr(comparison)
    assert aspects(comparison)["samples"] == sorted(samples_of_step(5) + samples_of_step(6))


def test_a_crash_is_the_one_difference_of_a_run_that_was_equal_until_then(base, tmp_path):
    comparison = diff(base, train(tmp_path, 2, last_step=4, fails=True))
    assert aspects(comparison) == {"ending": []} and comparison.first_step == 4


@pytest.mark.parametrize(("seeds", "step"), [((0, 1), None), ((0, 0), 7)])
def test_a_resumed_run_is_compared_from_where_it_begins(base, tmp_path, seeds, step):
    comparison = diff(base, train(tmp_path, 2, seeds=seeds, first_step=5))
    assert (comparison.first_step, comparison.exit_code) == (step, int(step is not None))
    assert comparison.not_compared == ["train: the steps before 5, at which B begins"]


@pytest.mark.parametrize(("seeds", "step"), [((0, 1), None), ((0, 0), 7)])
def test_a_resumed_run_that_counts_from_1_is_placed_by_its_samples(base, tmp_path, seeds, step):
    comparison = diff(base, train(tmp_path / "run", 2, seeds=seeds, first_step=5, restores=tmp_path / "state.pt"))
    assert (comparison.first_step, comparison.exit_code) == (step, int(step is not None))
    assert "its first was taken for step 5" in comparison.not_compared[0]


def test_runs_with_no_step_in_common_are_inconclusive(tmp_path):
    assert diff(train(tmp_path / "a", last_step=4), train(tmp_path / "b", first_step=5)).exit_code == 3


@pytest.mark.parametrize(
    ("edit", "found"), [(list, {}), (other_mask, {"masks": [SAMPLE]}), (shorter, {"tokens": [SAMPLE]})]
)
def test_bundles_that_were_keyed_apart_are_compared_on_what_they_hold(base, tmp_path, edit, found):
    other = bundled(train(tmp_path / "run", 2, edit), tmp_path / "b.zip")
    for first in (base, bundled(base, tmp_path / "a.zip")):
        comparison = diff(first, other)
        assert aspects(comparison) == found and "ordinary tokens" in comparison.not_compared[0]


def test_streams_are_joined_by_content(base, tmp_path):
    stream = train(tmp_path / "stream", 2, stream=True)
    assert diff(base, stream).verdict == "equal"
    assert diff(stream, train(tmp_path / "other", 4, stream=True, seeds=(0, 5))).first_step == 7


def test_streams_that_were_keyed_apart_are_never_called_equal(tmp_path):
    stream = train(tmp_path / "stream", stream=True)
    assert diff(stream, bundle := bundled(stream, tmp_path / "a.zip")).verdict == "inconclusive"
    comparison = diff(train(tmp_path / "other", 2, other_mask, stream=True), bundle)
    assert (list(aspects(comparison)), comparison.first_step) == (["masks"], 3)


def test_packs_that_a_collator_made_are_compared_by_step(tmp_path):
    def on_second_step(rows):
        rows[samples_of_step(2)[0]]["labels"][4] = -100

    a, b = (train(tmp_path / name, collate=packed) for name in "ab")
    assert diff(a, b).verdict == "equal"
    comparison = diff(a, train(tmp_path / "c", edit=on_second_step, collate=packed))
    assert "masks" in aspects(comparison) and comparison.first_step == 2


def test_a_trace_that_lacks_a_rank_is_inconclusive_and_not_different(base, tmp_path):
    whole = train(tmp_path / "whole", 2)
    shutil.rmtree(next(shutil.copytree(whole, tmp_path / "part").glob("rank-1*")))
    for other in (base, whole):
        result = ranktrace("diff", other, tmp_path / "part")
        assert result.status == 3 and "B: the trace lacks rank 1" in result.output


def test_a_cut_bundle_is_inconclusive(base, tmp_path):
    assert write_bundle(Trace(base), tmp_path / "cut.zip", limit=4000).left_out
    assert diff(base, tmp_path / "cut.zip").exit_code == 3


def test_an_unreadable_trace_exits_2(base, tmp_path):
    assert_refused(ranktrace("diff", base, tmp_path), "holds no ranktrace recording")

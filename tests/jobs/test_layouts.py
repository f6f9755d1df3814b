"""Who shares a batch is learnt from what the job does."""

import pytest

from tests.support.scenarios import checked, findings_of, only_fault


@pytest.mark.parametrize(
    "name, source",
    [
        ("columns", "slices"),
        ("columns_from_both_ends", "slices"),
        ("rows_of_one_batch", "slices"),
        ("mesh_from_a_group", "device mesh"),
        ("stages", "pipeline's stages"),
    ],
)
def test_peers_may_read_the_same_samples(name, source, tmp_path):
    _, report = checked("layouts", name, tmp_path, passes=["peer-batch-mismatch", "dropped-samples", "slow-loader"])
    assert "1 data-parallel replica," in report.seen[0] and source in report.seen[0]


@pytest.mark.parametrize("name", ["columns_of_other_rows", "unflattened_mesh", "stages_with_own_seeds"])
def test_peers_must_read_the_same_samples(name, tmp_path):
    _, report = checked("layouts", name, tmp_path, ["peer-batch-mismatch"])
    assert only_fault(report).severity == "error"


def test_ranks_that_all_take_one_slice_are_no_peers(tmp_path):
    checked("layouts", "the_same_columns", tmp_path, ["duplicate-samples"])


def test_a_guessed_layout_gives_no_error(tmp_path):
    finding = only_fault(checked("layouts", "mesh_with_odd_names", tmp_path, ["duplicate-samples"])[1])
    assert finding.severity == "warning"
    assert any("assumed, from a device mesh whose names" in note for note in finding.notes)


def test_a_broadcast_batch_makes_peers(tmp_path):
    _, report = checked("layouts", "broadcast", tmp_path)
    assert "from the broadcasts" in report.seen[0]


def test_a_broadcast_constant_is_no_batch(tmp_path):
    _, report = checked("layouts", "broadcast_constant", tmp_path, passes=["duplicate-samples"])
    assert "3 data-parallel replicas" in report.seen[0]


def test_one_rank_waits_for_its_data(tmp_path):
    (note,) = findings_of(checked("layouts", "one_slow_disk", tmp_path)[1], "slow-loader")
    assert note.ranks == [2] and "s for 3 batches" in note.message


def test_an_input_that_was_not_broadcast_again(tmp_path):
    finding = only_fault(checked("layouts", "broadcast_every_other_step", tmp_path, ["peer-batch-mismatch"])[1])
    assert (finding.ranks, finding.count) == ([1, 2], 3) and finding.where.endswith("step 2")


@pytest.mark.parametrize("name", ["own_batches_shared_out", "own_batches_drawn_at_random"])
def test_a_loop_with_its_own_batches_beside_an_evaluation_loader(name, tmp_path):
    trace, _ = checked("layouts", name, tmp_path)
    assert [each["source"] for each in trace.run.events("pass") if each["rank"] == 0][:3] == [
        "loader",
        "model",
        "loader",
    ]


def test_the_first_round_of_an_endless_pass_is_judged(tmp_path):
    finding = only_fault(checked("layouts", "own_batches_not_shared_out", tmp_path, ["duplicate-samples"])[1])
    assert "each in its own order" in finding.message

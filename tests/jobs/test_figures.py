"""The number or the file that an evaluation ends in."""

import pytest

from ranktrace_analyzer.derived.results.origins import origins
from tests.support.scenarios import checked, findings_of, only_fault

RESULT_RULES = ["result-duplicates", "result-missing", "result-order"]
FILES = ["a.jsonl", "b.csv", "c.csv", "d.parquet", "e.pkl"]


@pytest.mark.parametrize(
    "name",
    [
        "sums_and_counts",
        "means_of_equal_shares",
        "means_of_each_batch",
        "padding_taken_off",
        "whole_counts",
    ],
)
def test_sound_reductions(name, tmp_path):
    assert not checked("figures", name, tmp_path, passes=["metric-reduction"])[1].findings


@pytest.mark.parametrize("name", ["mean_losses", "percentages", "whole_percentages", "means_in_an_earlier_pass"])
def test_a_mean_of_unequal_ranks_means(name, tmp_path):
    finding = only_fault(checked("figures", name, tmp_path, ["metric-reduction"])[1])
    assert "rank 0 took its mean over 18 samples and rank 2 over 4" in finding.message


def test_equal_rows_with_unequal_targets(tmp_path):
    finding = only_fault(checked("figures", "mean_token_losses", tmp_path, ["metric-reduction"])[1])
    assert "over 8 targets and rank 0 over 4" in finding.message


@pytest.mark.parametrize("name", ["seconds", "merged_as_objects", "all_right_or_all_wrong"])
def test_an_unexplained_number_is_neither_passed_nor_blamed(name, tmp_path):
    assert not checked("figures", name, tmp_path, skips=["metric-reduction"])[1].findings


def test_each_reduction_that_was_not_compared_is_named(tmp_path):
    trace, _ = checked("figures", "floats_that_cannot_be_compared", tmp_path, skips=["metric-reduction"])
    (result,) = trace.check(select="metric-reduction").rules
    assert [result.reason.count(why) for why in ("was not kept", "unequally often")] == [2, 2]


def test_a_pass_does_not_speak_for_integers_that_were_not_read(tmp_path):
    trace, _ = checked("figures", "integers_that_cannot_be_compared", tmp_path, passes=["metric-reduction"])
    (result,) = trace.check(select="metric-reduction").rules
    assert "besides integers from 4 lines that were not read" in result.reason


@pytest.mark.parametrize("name", ["only_integers_that_cannot_be_compared", "reduced_only_when_all_evaluate_everything"])
def test_no_pass_where_nothing_was_compared(name, tmp_path):
    checked("figures", name, tmp_path, skips=["metric-reduction"])


def test_shares_that_are_never_merged(tmp_path):
    (note,) = findings_of(checked("figures", "never_merged", tmp_path)[1], "metric-reduction")
    assert "10 of 30 samples" in note.message


def test_prompts_need_no_merging(tmp_path):
    _, report = checked("figures", "rollouts_from_shares", tmp_path, inconclusive=True)
    assert not findings_of(report, "metric-reduction")


def test_a_reduced_count_that_includes_padding(tmp_path):
    _, report = checked("figures", "padding_counted", tmp_path, ["result-duplicates"], samples=[0, 1])
    assert "counts 33 rows for 31 samples" in only_fault(report).message


@pytest.mark.parametrize(
    "name, finds, passes",
    [
        ("files_in_order", [], RESULT_RULES),
        ("files_with_padding", ["result-duplicates"], ["result-missing"]),
        ("files_rank_by_rank", ["result-order"], ["result-duplicates"]),
    ],
)
def test_every_kind_of_file_is_traced_and_logs_are_passed_over(name, finds, passes, tmp_path):
    trace, _ = checked("figures", name, tmp_path, finds, passes=passes)
    found = origins(trace.run)
    assert sorted(origin.name for origin in found) == FILES
    assert len({tuple(origin.samples) for origin in found}) == 1 and found[0].samples.min() == 0


def test_rows_that_hold_their_questions_need_no_order(tmp_path):
    checked("figures", "file_with_questions", tmp_path, skips=["result-order"], passes=["result-missing"])


def test_a_files_own_numbering_is_no_id(tmp_path):
    checked("figures", "numbered_from_a_thousand", tmp_path, ["result-order"])


def test_rows_may_be_sorted_by_ids_that_count_up(tmp_path):
    checked("figures", "sorted_by_their_own_ids", tmp_path, passes=RESULT_RULES)


def test_one_ranks_rows_overwrite_the_others(tmp_path):
    finding = only_fault(checked("figures", "keyed_by_a_counter", tmp_path, ["result-missing"])[1])
    assert finding.samples == [sample for sample in range(60) if sample % 3 < 2]
    assert "rows of rank 2 alone" in finding.help


def test_a_detectors_results_are_traced_image_by_image(tmp_path):
    checked(
        "figures", "detections_under_a_counter", tmp_path, ["result-missing"], samples=[1, 3, 4, 6, 7, 9, 10, 12, 13]
    )


def test_ranks_overwrite_one_file(tmp_path):
    _, report = checked("figures", "one_file_for_all_ranks", tmp_path, ["result-missing"])
    assert only_fault(report).samples == [sample for sample in range(48) if sample % 3 < 2]


def test_one_rank_may_write_a_file_for_each_share(tmp_path):
    checked("figures", "a_file_for_each_share", tmp_path)


def test_the_names_of_classes_give_the_whole_verdict(tmp_path):
    name = "class_names_after_padded_batches"
    finding = only_fault(checked("figures", name, tmp_path, ["result-duplicates"], samples=[0, 4, 8])[1])
    assert finding.message == "the 20 saved predictions cover only 14 of 20 samples"
    assert "samples 14-19 were computed and discarded" in finding.notes[0]
    assert "every row from 4 on belongs to another sample" in finding.notes[1]


@pytest.mark.parametrize(
    "name, cause, advice",
    [
        ("reduction_left_out", "rank 1 left out the all_reduce", "`continue`"),
        ("barrier_on_one_rank", "made the barrier", "same order"),
        ("lists_of_unequal_length", "rank 0 repeats the all_gather", "same length"),
    ],
)
def test_a_hang_names_its_cause(name, cause, advice, tmp_path):
    _, report = checked("figures", name, tmp_path, ["collective-mismatch"], crashes=True, allows=["crash"])
    (finding,) = findings_of(report, "collective-mismatch")
    assert cause in finding.notes[0] and advice in finding.help, finding
    assert name != "reduction_left_out" or finding.notes[0].endswith("in step 2")


def test_one_barrier_may_be_entered_from_two_lines(tmp_path):
    checked("figures", "barriers_from_two_branches", tmp_path, passes=["collective-mismatch"])

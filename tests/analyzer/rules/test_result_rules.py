import numpy as np
import pytest

from ranktrace_analyzer.derived.results.origins import origins
from tests.support.written import Job, classes, faults, logits, status, strided

RESULT_RULES = ("result-order", "result-duplicates", "result-missing")


def merge(shares, batch_size, how):
    if how == "rank-major":
        return np.concatenate(shares)
    if how == "interleaved":
        return np.stack(shares, 1).ravel()
    return np.concatenate(
        [share[at : at + batch_size] for at in range(0, len(shares[0]), batch_size) for share in shares]
    )


@pytest.mark.parametrize("seed", range(40))
def test_findings_are_those_of_the_rows_that_were_saved(tmp_path, seed):
    random = np.random.default_rng(seed)
    size, ranks, batch_size = int(random.integers(40, 90)), int(random.integers(1, 7)), int(random.integers(1, 9))
    shares = strided(size, ranks)
    saved = merge(shares, batch_size, random.choice(["rank-major", "interleaved", "batch-interleaved"]))
    saved = saved[: size if random.random() < 0.6 else None]
    job = Job(tmp_path, ranks).evaluate(shares, batch_size, top=classes)
    report = job.save((classes if seed % 2 else logits)(saved)).check()

    counts, firsts = np.bincount(saved, minlength=size), list(dict.fromkeys(saved.tolist()))
    named = {finding.rule: finding.samples for finding in report.findings}
    assert named.get("result-duplicates", []) == np.flatnonzero(counts > 1).tolist()
    assert named.get("result-missing", []) == np.flatnonzero(counts == 0).tolist()
    assert ("result-order" in named) == (firsts != sorted(firsts))
    assert "skipped" not in {status(report, rule) for rule in RESULT_RULES}


@pytest.mark.parametrize("seed", range(8))
def test_any_permutation_of_distinct_outputs_is_decoded(tmp_path, seed):
    random = np.random.default_rng(seed)
    roots, saved = random.permutation(500)[:31], random.permutation(31)
    job = Job(tmp_path, 3).evaluate(strided(31, 3), roots=roots).save(logits(saved))
    (origin,) = origins(job.trace().run)
    assert (origin.name, origin.epoch.number) == ("out.npy", 1)
    assert origin.positions.tolist() == saved.tolist()
    assert origin.samples.tolist() == roots[saved].tolist()
    assert origin.digests.tolist() == logits(saved).tolist()
    assert faults(job.check())["result-order"].severity == "warning"


def test_a_subset_may_be_saved_in_the_order_of_its_root(tmp_path):
    roots = np.random.default_rng(0).permutation(500)[:30]
    assert not Job(tmp_path, 3).evaluate(strided(30, 3), roots=roots).save(logits(roots.argsort())).check().findings


def padded_steps(job):
    steps = [[start, start + 1, start + 2, start + 3, start, start] for start in range(0, 20, 4)]
    job.evaluate(list(np.reshape(steps, (5, 3, 2)).swapaxes(0, 1).reshape(3, -1)), 2, top=lambda rows: classes(rows, 1))
    return np.ravel(steps)[:20]


def test_padding_in_every_step_is_explained(tmp_path):
    job = Job(tmp_path, 3)
    (finding,) = job.save(logits(padded_steps(job))).check().faults
    assert finding.message == "the 20 saved predictions cover only 14 of 20 samples"
    assert finding.notes == [
        "samples 0, 4 and 8 count three times; samples 14-19 were computed and discarded",
        "nothing was reordered, but every row from 4 on belongs to another sample",
        "every batch of 4 was padded to 6 with its first sample; 30 rows were gathered and the first 20 kept",
    ]


def test_constant_predictions_do_not_clear_padding_in_every_step(tmp_path):
    job = Job(tmp_path, 3)
    report = job.save(classes(padded_steps(job), 1)).check()
    assert [(each.rule, each.severity) for each in report.findings] == [("result-duplicates", "warning")]
    assert status(report, "result-order") == status(report, "result-missing") == "skipped"


def test_padding_in_every_step_is_cleared_by_a_right_result(tmp_path):
    job = Job(tmp_path, 3)
    padded_steps(job)
    assert not job.save(logits(range(20))).check().findings


def test_few_class_predictions_decide_nothing(tmp_path):
    shares = strided(6, 2)
    report = Job(tmp_path, 2).evaluate(shares, top=classes).save(classes(np.concatenate(shares))).check()
    assert not report.findings
    assert "ranktrace.results" in next(each for each in report.rules if each.rule == "result-order").reason


@pytest.mark.parametrize(
    ("options", "expected"), [({"how": "scored"}, "skipped"), ({"ids": np.concatenate(strided(30, 3))}, "passed")]
)
def test_order_is_free_with_ids_or_for_a_metric(tmp_path, options, expected):
    shares = strided(30, 3)
    report = Job(tmp_path, 3).evaluate(shares).save(logits(np.concatenate(shares)), **options).check()
    assert not report.findings and status(report, "result-order") == expected


def test_scored_columns_must_agree(tmp_path):
    shares = strided(60, 3)
    job = Job(tmp_path, 3).evaluate(shares, field=classes)
    report = job.save(logits(np.concatenate(shares)), how="scored", labels=classes(range(60))).check()
    assert "`values` and `labels` are in different orders" in faults(report)["result-order"].message


def test_disorder_within_unlinked_batches_is_not_judged(tmp_path):
    saved = logits(np.arange(32).reshape(-1, 4)[:, ::-1].ravel())
    assert faults(Job(tmp_path / "a", 1).evaluate([range(32)]).save(saved).check())
    assert not Job(tmp_path / "b", 1).evaluate([range(32)], linked=False).save(saved).check().findings


def test_an_earlier_pass_may_be_saved_last(tmp_path):
    shares, job = strided(30, 3), Job(tmp_path, 3)
    for salt in range(3):
        job.evaluate(shares, salt=salt)
    assert faults(job.save(logits(np.concatenate(shares), 1)).check())["result-order"].where.endswith("pass 2")


def test_a_fault_in_every_pass_is_one_finding(tmp_path):
    shares, job = strided(30, 3), Job(tmp_path, 3)
    for salt in range(4):
        job.evaluate(shares, salt=salt).save(logits(np.concatenate(shares), salt))
    (finding,) = job.check().findings
    assert "3 more results" in finding.notes[-1]


@pytest.mark.parametrize(("merged", "expected"), [((0, 2), set()), ((0, 1, 2, 3), {"result-duplicates"})])
def test_model_parallel_peers_are_merged_once(tmp_path, merged, expected):
    shares = [share for share in strided(30, 2) for _ in range(2)]
    saved = merge([shares[rank] for rank in merged], 4, "interleaved")
    report = Job(tmp_path, 4).evaluate(shares).save(logits(saved)).check(layout={"dp": 2, "tp": 2})
    assert set(faults(report)) == expected


def test_one_share_is_missing_only_if_the_other_ranks_ended(tmp_path):
    shares = strided(30, 3)
    job = Job(tmp_path, 3).evaluate(shares).save(logits(shares[0]))
    assert faults(job.check())["result-missing"].count == 20
    assert not job.check(unended=[1]).findings
    assert status(job.save(logits(shares[1]), 1).save(logits(shares[2]), 2).check(), "result-missing") == "passed"


def test_a_missing_rank_decides_nothing(tmp_path):
    shares = strided(30, 3)
    report = Job(tmp_path, 3).evaluate(shares).save(logits(np.concatenate(shares))).check(absent=[2])
    assert {status(report, rule) for rule in RESULT_RULES} == {"skipped"}


def test_a_lost_last_step_is_missing_unless_it_is_the_next_file(tmp_path):
    job = Job(tmp_path, 3).evaluate(strided(30, 3)).save(logits(range(24)))
    assert faults(job.check())["result-missing"].samples == list(range(24, 30))
    assert not job.save(logits(range(24, 30))).check().findings


@pytest.mark.parametrize(("last", "expected"), [(0, {"result-duplicates"}), (5, set())])
def test_a_stream_repeats_only_by_wrapping_around(tmp_path, last, expected):
    rows = np.array([*range(11), last])
    shares = list(rows.reshape(3, 2, 2).swapaxes(0, 1).reshape(2, -1))
    assert set(faults(Job(tmp_path, 2).evaluate(shares, 2, stream=True).save(logits(rows)).check())) == expected


@pytest.mark.parametrize(("size", "expected"), [(31, [[0, 1]]), (30, [])])
def test_a_metric_that_merges_padding(tmp_path, size, expected):
    shares = strided(size, 3)
    job = Job(tmp_path, 3).evaluate(shares)
    for rank, share in enumerate(shares):
        job.event(rank, "metric", kind="Accuracy", pass_id=0, rows=len(share))
    assert [finding.samples for finding in job.check().findings] == expected


def test_labels_saved_beside_make_disorder_a_warning(tmp_path):
    shares = strided(60, 3)
    job = Job(tmp_path, 3).evaluate(shares, field=classes).save(logits(np.concatenate(shares)))
    assert faults(job.check())["result-order"].severity == "error"
    assert faults(job.save(classes(np.concatenate(shares))).check())["result-order"].severity == "warning"

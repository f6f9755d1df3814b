"""Evaluations and their results, across world sizes."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrace_analyzer import diff
from ranktrace_analyzer.comparing.joining import Join
from tests.support.commands import ranktrace
from tests.support.forking import record_forked
from tests.support.written import Job, logits, strided
from traces.cases import FOLDER

SIZE = 23
LOST, REPEATED = list(range(14, 20)), [0, 4, 8]


def aspects(comparison):
    return {each.aspect: each.samples for each in comparison.differences}


def test_one_rank_against_three_names_the_lost_and_the_repeated_samples(tmp_path):
    job = FOLDER / "padded-gather/job.py"
    launcher = "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3"
    record = sys.executable, "-m", "ranktrace_analyzer", "record", "-o", tmp_path / "three", "--"
    subprocess.run([*record, sys.executable, "-m", *launcher, job], check=True, timeout=180)
    arguments = "diff", record_forked(job, [], tmp_path), tmp_path / "three"
    result = ranktrace(*arguments)
    assert result.status == 1
    assert "samples 14-19 are lost in B" in result.output and "samples 0, 4 and 8 are repeated in B" in result.output
    found = {
        each["aspect"]: each["samples"]
        for each in json.loads(ranktrace(*arguments, "--format", "json").output)["differences"]
    }
    assert (found["result-samples"], found["result-repeats"]) == (LOST, REPEATED)


def test_their_bundles_name_them_too():
    one, broken, fixed = (FOLDER / f"padded-gather/{name}.zip" for name in ("one-rank", "broken", "fixed"))
    assert aspects(diff(one, broken)) == {"result-samples": LOST, "result-repeats": REPEATED}
    assert diff(one, fixed).verdict == "equal"


def test_without_a_result_repeated_deliveries_are_a_difference():
    comparison = diff(*(FOLDER / f"padded-gather/{name}.zip" for name in ("one-rank", "unsaved")))
    assert aspects(comparison) == {"repeats": [0, 4, 8, 12, 16]}


@pytest.mark.parametrize("example", sorted(FOLDER.glob("*/fixed.zip")), ids=lambda path: path.parent.name)
def test_an_example_equals_itself_and_not_its_broken_twin(example):
    assert diff(example, example).verdict == "equal"
    assert diff(example.with_name("broken.zip"), example).verdict == "different"


@pytest.fixture
def one_rank(tmp_path):
    return Job(tmp_path / "a", 1).evaluate(strided(SIZE, 1)).save(logits(range(SIZE))).trace()


def test_padding_that_the_result_drops_is_no_difference(one_rank, tmp_path):
    other = Job(tmp_path / "b", 4).evaluate(strided(SIZE, 4)).save(logits(range(SIZE))).trace()
    assert diff(one_rank, other).verdict == "equal"


def test_rank_major_rows_differ_in_order_and_not_in_value(one_rank, tmp_path):
    shares = [np.arange(rank, SIZE, 2) for rank in (0, 1)]
    comparison = diff(one_rank, Job(tmp_path / "b", 2).evaluate(shares).save(logits(np.concatenate(shares))).trace())
    assert list(aspects(comparison)) == ["result-order"] and "same values in 23 rows" in repr(comparison)


def test_a_file_a_rank_is_one_result(one_rank, tmp_path):
    job = Job(tmp_path / "b", 3).evaluate(shares := [np.arange(rank, SIZE, 3) for rank in range(3)])
    for rank, share in enumerate(shares):
        job.save(logits(share), rank)
    comparison = diff(one_rank, job.trace())
    assert comparison.verdict == "equal" and "same values in 23 rows" in repr(comparison)


def test_other_values_are_named_by_sample(one_rank, tmp_path):
    def changed(samples):
        return np.where(np.isin(samples, [5, 17]), logits(samples, 1), logits(samples))

    other = Job(tmp_path / "b", 2).evaluate(strided(SIZE, 2), output=changed).save(changed(np.arange(SIZE))).trace()
    assert aspects(diff(one_rank, other)) == {"result-values": [5, 17]}


@given(*[st.lists(st.sampled_from([0, 1, 2, 3, 5, 2**50]), max_size=12)] * 2)
@settings(derandomize=True, deadline=None)
def test_a_join_pairs_the_nth_visit_with_the_nth(a, b):
    def visits(ids):
        return {(sample, ids[:at].count(sample)): at for at, sample in enumerate(ids)}

    arrays = [np.array(ids, np.int64) for ids in (a, b)]
    join, in_a, in_b = Join.of(arrays, arrays), visits(a), visits(b)
    assert list(zip(*join.pairs)) == [(in_a[visit], in_b[visit]) for visit in sorted(in_a.keys() & in_b.keys())]
    assert join.samples[join.only_in(0)].tolist() == sorted({*a} - {*b})

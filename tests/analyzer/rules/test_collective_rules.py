import numpy as np
import pytest

from ranktrace_analyzer.derived.ranks import collectives
from ranktrace_analyzer.parallel import sizes
from tests.support.written import Job, faults, status

FRAMES = [{"file": "/code/job.py", "line": 7, "function": "main", "library": False}]


@pytest.mark.parametrize("seed", range(10))
def test_one_wrong_slot_is_found_among_many(tmp_path, seed):
    random = np.random.default_rng(seed)
    ranks = int(random.integers(2, 7))
    receiver, sender = random.integers(ranks, size=2)
    job = Job(tmp_path, ranks).gather().gather()
    assert status(job.check(), "gather-corrupt") == "passed"
    for rank in range(ranks):
        job.call(rank, received=np.arange(ranks) + 100 * (np.arange(ranks) == sender) * (rank == receiver))
    (finding,) = job.gather().check().findings
    assert f"gave rank {receiver} other values than rank {sender} sent" in finding.message


@pytest.mark.parametrize(
    ("shapes", "slots", "differ"),
    [
        ([[4, 2], [3, 2]], None, True),
        ([[4, 2], [3, 2]], [[4, 2], [3, 2]], False),
        ([[4, 2], [3, 2]], [[3, 2], [4, 2]], True),
        ([[1], []], None, False),
        ([[11, 1], [11]], None, False),
        ([[11], [1]], None, True),
    ],
)
def test_shapes_must_agree_or_be_listed_in_the_slots(tmp_path, shapes, slots, differ):
    job = Job(tmp_path, 2)
    for rank, shape in enumerate(shapes):
        job.call(rank, shape=shape, slots=slots)
    assert set(faults(job.check())) == ({"collective-mismatch"} if differ else set())


def test_only_the_first_disagreement_is_reported(tmp_path):
    job = Job(tmp_path, 3).gather()
    for _ in range(3):
        job.call(0).call(1, "broadcast").call(2)
    (finding,) = job.check().findings
    assert finding.ranks == [1] and "broadcast on rank 1, all_gather on ranks 0 and 2" in finding.message


@pytest.mark.parametrize("op", ["all_gather", "all_reduce"])
@pytest.mark.parametrize("odd_turn", [None, 0, 4, 9])
def test_ranks_are_compared_a_stretch_and_a_rank_at_a_time(tmp_path, monkeypatch, op, odd_turn):
    job = Job(tmp_path, 3)
    for turn in range(10):
        job.call(0, op).call(1, op, shape=(3, 2) if turn == odd_turn else (4, 2)).call(2, op)
    whole = job.check()
    monkeypatch.setattr(collectives, "STRETCH_TURNS", 4)
    monkeypatch.setattr(sizes, "SHARE_BYTES", 0)
    assert str(job.check()) == str(whole)
    assert [finding.ranks for finding in whole.findings] == ([] if odd_turn is None else [[1]])


def waiting(folder):
    return Job(folder, 3).gather().call(0, left="error").call(1, left="error").fail(0, "timeout").fail(1, "timeout")


def test_the_absent_rank_and_its_place_are_named(tmp_path):
    (finding,) = waiting(tmp_path).call(2, "barrier", left="error").fail(2, "timeout").check().findings
    assert finding.ranks == [2] and "was waiting in barrier at job.py:3" in finding.message
    assert "crash" not in finding.follows


def test_a_rank_that_failed_first_makes_it_a_consequence(tmp_path):
    (finding,) = waiting(tmp_path).fail(2).check().findings
    assert "had failed with RuntimeError at job.py:9" in finding.message and "crash" in finding.follows


@pytest.mark.parametrize("options", [{"unended": [2]}, {"absent": [2]}])
def test_a_short_or_missing_trace_is_no_finding(tmp_path, options):
    report = waiting(tmp_path).check(**options)
    assert not report.findings and status(report, "collective-mismatch") == "skipped"


@pytest.mark.parametrize(("seconds", "expected"), [(2, []), (32, ["warning"])])
def test_a_killed_job_is_judged_by_how_long_it_stood(tmp_path, seconds, expected):
    job = Job(tmp_path, 2).gather().call(0, left=None)
    for rank in range(2):
        job.event(rank, "stall", seconds=seconds, frames=FRAMES)
    assert [finding.severity for finding in job.check(unended=[0, 1]).findings] == expected


def test_calls_that_went_unseen_in_a_run_that_ended_well_are_no_finding(tmp_path):
    report = Job(tmp_path, 2).call(0, shape=[9]).gather().check()
    assert not report.findings
    assert status(report, "collective-mismatch") == status(report, "gather-corrupt") == "skipped"


@pytest.mark.parametrize("op", ["barrier", "all_reduce"])
def test_unequal_counts_of_barriers_or_reductions_are_not_passed(tmp_path, op):
    job = Job(tmp_path, 2).gather().gather(op=op, queued=True)
    assert status(job.check(), "collective-mismatch") == "passed"
    (result,) = job.call(1, op, queued=True).trace().check(select="collective-mismatch").rules
    assert (
        result.status == "skipped" and "rank 1 was seen to make 2 barriers or reductions and rank 0 1" in result.reason
    )


def test_calls_that_return_at_once_and_then_hang(tmp_path):
    job = Job(tmp_path, 2).call(0, queued=True).call(1, "all_reduce", queued=True)
    for rank in range(2):
        job.event(rank, "stall", seconds=32, frames=FRAMES)
    (finding,) = job.check(unended=(0, 1)).findings
    assert (finding.severity, finding.ranks) == ("error", [1]) and "waiting in all_reduce" in finding.message


@pytest.mark.parametrize("queued", [False, True])
def test_only_a_call_that_really_ended_has_misread_bytes(tmp_path, queued):
    (finding,) = Job(tmp_path, 2).call(0, queued=queued).call(1, shape=(3, 2), queued=queued).check().findings
    assert any("misread" in note for note in finding.notes) != queued

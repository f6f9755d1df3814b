"""The run comes first, and the trace survives."""

import os
import signal

import pytest

from ranktrace_analyzer import RanktraceError
from tests.recorder.harness import JOBS, RUN_JOB, Lab, assert_clean, assert_inconclusive, faults, passed, wait_for


@pytest.fixture(scope="module")
def unrecorded(tmp_path_factory, torch_server):
    lab = Lab(tmp_path_factory.mktemp("unrecorded"), lambda: torch_server)
    return {name: lab.ranks(1, f"troubled:{name}", None, trace=None)[0] for name in ("disk_trouble", "buggy_recorder")}


def assert_unharmed(job, plain):
    assert job.finish().said == plain.finish().said
    assert len(job.warnings) == 1 and job.errors.count("\n") == plain.errors.count("\n") + 1, job.errors


def assert_nothing_is_assumed(trace):
    report = assert_inconclusive(trace)
    assert "dropped-samples" not in passed(report) | {finding.rule for finding in report.findings}
    return " ".join(report.doubts)


@pytest.mark.parametrize(
    "trouble, doubt",
    [
        ("fill_disk", "gap on rank 0 (writer: File too large)"),
        # Where nothing more can be written, the missing end is the mark.
        ("forbid_writing", "has no end"),
        ("stall", "has no end"),
        ("stall_with_full_queue", "has no end"),
        ("delete_files", None),
        ("delete_folder", None),
    ],
)
def test_trouble_with_the_disk_costs_only_the_rest_of_the_trace(lab, unrecorded, trouble, doubt):
    assert_unharmed(lab.fork("troubled:disk_trouble", trouble), unrecorded["disk_trouble"])
    if doubt:
        assert doubt in assert_nothing_is_assumed(lab.trace())
        assert 3 <= len(lab.batches()) < 300
    else:
        with pytest.raises(RanktraceError, match="does not exist|holds no ranktrace recording"):
            lab.trace()


@pytest.mark.parametrize(
    "function",
    [
        "hooks.loader:new_pass",
        "hooks.loader:_settle",
        "capture.batches:take",
        "hooks.fetch:random_state",
        "capture.fetching:locate",
        "hooks.model:model_number",
        "hooks.model:probe",
        "hooks.collectives:user_site",
        "hooks.saving:record_result",
        "encode.deliveries:Delivery.settle",
        "runtime.writer:build_from_rows",
    ],
)
def test_a_bug_in_the_recorder_leaves_a_gap(lab, unrecorded, function):
    (job,) = lab.ranks(1, "troubled:buggy_recorder", function)
    assert_unharmed(job, unrecorded["buggy_recorder"])
    assert "gap" in assert_nothing_is_assumed(lab.trace())


@pytest.mark.parametrize(
    "name", ["utils.data.dataloader._BaseDataLoaderIter._next_index", "utils.data._utils.fetch._MapDatasetFetcher"]
)
def test_a_hook_that_cannot_be_installed_is_never_a_pass(lab, name):
    lab.fork("troubled:without", name, trace=None).finish()
    assert "hooks could not be installed" in assert_nothing_is_assumed(lab.trace())


def test_a_bad_batch_is_written_before_the_model_runs(lab):
    lab.fork("troubled:dies_at_a_bad_token").finish(134)
    assert [each.samples for each in lab.trace().check(select="token-out-of-range").faults] == [[81]]


def test_values_on_a_stuck_device_hold_nothing_else_back(lab):
    assert not lab.fork("troubled:stuck_device").finish().warnings
    assert len(lab.batches()) == 99
    assert "device: unfinished" in assert_nothing_is_assumed(lab.trace())


def test_an_exception_from_a_signal_handler_is_not_taken_for_a_bug(lab):
    job = lab.fork("troubled:handler_raises").finish()
    assert job.values("preempted") and not job.warnings


def test_forking_while_the_writer_is_busy(lab):
    job = lab.fork("troubled:forks_while_writing").finish()
    assert job.values("child") == [0] * 15 and not job.warnings
    assert len(lab.trace().table("batches").collect()) == 60 + 15 * 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_leaves_its_batches(lab, number):
    job = lab.fork("troubled:ends_by", "waiting").until_it_says("waiting")
    lab.until_recorded(10)
    os.kill(job.pid, number)
    assert lab.batches() == job.finish(-number).values("batch")
    assert "has no end" in assert_nothing_is_assumed(lab.trace())


def test_os_exit_loses_nothing(lab):
    job = lab.fork("troubled:ends_by", "os._exit").finish(3)
    assert lab.batches() == job.values("batch")


def test_a_running_job_can_be_checked(lab):
    job = lab.record(*RUN_JOB, "troubled:ends_by", "waiting").until_it_says("waiting")
    lab.until_recorded(10)
    assert "still running" in assert_nothing_is_assumed(lab.trace())
    (lab.folder / "go-on").touch()
    while job.running:
        assert not faults(lab.trace().check())
    assert "dropped-samples" in passed(assert_clean(lab.trace()))


def test_a_hang_shows_which_rank_stopped_where_and_after_which_samples(lab):
    waiting, stuck = lab.ranks(2, "troubled:hangs")
    lines = (JOBS / "troubled.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "rank 1 stops here" in text)
    wait_for(lambda: len(stuck.values("batch")) == 3)
    lab.until_recorded(6)
    wait_for(lambda: f"rank 1: stuck at troubled.py:{line}," in str(lab.trace().check(select="crash")))
    for job in (waiting, stuck):
        os.kill(job.pid, signal.SIGSTOP)  # so that neither sees the other die
    for job in (waiting, stuck):
        job.kill()
    report = lab.trace().check()
    (stops,) = (finding.evidence[0].lines for finding in report.findings if finding.rule == "crash")
    assert stops[0].startswith(f"rank 0: waiting in all_gather at troubled.py:{line + 1}, after batch 2 of train")
    assert all(str(sample) in stops[1].partition("(samples")[2] for sample in stuck.values("batch")[-1])
    assert report.verdict != "clean" and faults(report) <= {"collective-mismatch"}

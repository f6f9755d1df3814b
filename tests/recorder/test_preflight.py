"""`ranktrace preflight`, through the real command and real launchers."""

import json
import shlex
import sys

import psutil
import pytest

from tests.recorder.harness import JOBS, RANKTRACE, RUN_JOB, wait_for
from tests.support.commands import ranktrace
from tests.support.truth import assert_bundle_agrees

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node", "2", str(JOBS / "run.py")]


def left_running(folder):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def preflight(lab, *command, options=(), status=0):
    job = lab.command(*RANKTRACE, "preflight", "-o", "trace", "--format", "json", *options, "--", *command)
    job.finish(status)
    wait_for(lambda: not left_running(lab.folder))
    assert "preflight changes the run" in job.errors
    assert not (lab.folder / "ended").is_file() and not list(lab.folder.glob("ended/*"))
    return json.loads(job.output), job.errors


def faults(report):
    return {each["rule"]: each for each in report["findings"] if each["severity"] != "note"}


def passed(report):
    return {each["rule"] for each in report["rules"] if each["status"] == "passed"}


def test_ranks_and_workers_read_the_data_that_no_step_reached(lab):
    report, errors = preflight(lab, *TWO_RANKS, "preflown:on_ranks", status=1)
    assert errors.count("stepped") == 4 and "Traceback" not in errors  # the third step never returns
    found = faults(report)
    assert found.keys() == {"masked-labels", "train-eval-leak"} and found["masked-labels"]["samples"] == [150]
    assert found["masked-labels"]["where"].endswith("batch 18")
    assert {"dropped-samples", "duplicate-samples", "label-shift", "crash"} <= passed(report)
    assert "stopped the training after 3 steps" in report["remarks"][0]

    trace = lab.trace()
    assert_bundle_agrees(trace, trace.check(), lab.folder / "bundle.zip")
    assert "steps run from 1 to 3" in ranktrace("show", trace.path, "--step", 4).errors
    assert ranktrace("report", trace.path, "-o", lab.folder / "report.html").status == 0
    assert "-1" not in ranktrace("show", trace.path).output.replace("ranks 0-1", "")


def test_a_rank_that_would_run_out_first_is_named(lab):
    report, _ = preflight(lab, *TWO_RANKS, "preflown:uneven_streams", status=1)
    assert [(each["rule"], each["ranks"]) for each in faults(report).values()] == [("uneven-steps", [0])]


def test_neither_a_parent_nor_a_shell_goes_on(lab):
    report, _ = preflight(lab, "sh", "-c", f"{shlex.join(RUN_JOB)} preflown:spawns; touch ended")
    assert "dropped-samples" in passed(report)


def test_an_endless_stream_is_read_to_a_stated_limit(lab):
    report, _ = preflight(lab, *RUN_JOB, "preflown:endless", options=["--steps", "5"])
    assert "after 5 steps" in report["remarks"][0] and "limit of 2,000 batches" in report["remarks"][0]
    assert len(lab.batches()) == 2000


def test_an_epoch_that_ends_first_ends_the_run(lab):
    report, errors = preflight(lab, *RUN_JOB, "preflown:short_epoch")
    assert errors.count("stepped") == 2 and "dropped-samples" in passed(report)


def test_a_record_that_cannot_be_read_is_named(lab):
    report, errors = preflight(lab, *RUN_JOB, "preflown:bad_record", status=1)
    assert faults(report)["crash"]["samples"] == [61] and "this record cannot be read" in errors


def test_a_prefetching_thread_and_a_loader_for_a_later_stage(lab):
    report, _ = preflight(lab, *RUN_JOB, "preflown:prefetches_in_a_thread")
    assert "dropped-samples" in passed(report) and "shuffles and was never trained on" in report["remarks"][0]


def test_a_loop_with_no_loader_is_stopped_and_is_not_called_clean(lab):
    report, _ = preflight(lab, *RUN_JOB, "preflown:no_loader", status=3)
    assert "only the first steps" in report["doubts"][0]


@pytest.mark.parametrize("dispatch", ["False", "True"])
def test_accelerate(lab, dispatch):
    report, _ = preflight(lab, *TWO_RANKS, "preflown:accelerated", dispatch)
    assert "96 deliveries" in report["seen"][1] and "all 16 samples" in report["seen"][2]
    assert {"duplicate-samples", "train-eval-leak"} <= passed(report)


def test_trainer_and_the_evaluation_that_it_has_yet_to_make(lab):
    report, _ = preflight(lab, *RUN_JOB, "preflown:trainer", status=1)
    assert [(each["rule"], each["samples"]) for each in faults(report).values()] == [("masked-labels", [77])]
    assert "all 8 samples" in report["seen"][2]


def test_a_command_that_cannot_run_is_refused(tmp_path):
    result = ranktrace("preflight", "-o", tmp_path / "trace", "--", "no-such-program")
    assert result.status == 2 and "cannot run no-such-program" in result.errors


def test_diff_compares_two_preflights_to_their_ends_and_a_whole_run_for_the_first_steps(lab):
    for name, masked in (("a", "5"), ("b", "70")):
        lab.command(*RANKTRACE, "preflight", "-o", name, "--", *RUN_JOB, "preflown:masks", masked).finish(1)
    lab.fork("preflown:masks", "71", trace="whole").finish()
    assert "samples 5 and 70" in ranktrace("diff", lab.folder / "a", lab.folder / "b").output
    result = ranktrace("diff", lab.folder / "b", lab.folder / "whole")
    assert result.status == 0 and "anything beyond step 3" in result.output

"""`ranktrace watch` on jobs that are running, or have yet to start."""

import os
import signal
import sys

import pytest

from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.watching import follow, status
from ranktrace_analyzer.watching.follow import Watcher
from tests.recorder.harness import RANKTRACE, finish, wait_for
from tests.support.commands import assert_refused, ranktrace


def watch(lab, *options):
    watching = lab.command(*RANKTRACE, "watch", "trace", *options)
    wait_for(lambda: "watching" in watching.errors)
    return watching


def test_a_finding_is_printed_once_while_the_job_runs(lab):
    watching, cancelling = watch(lab), watch(lab, "--exit-on", "warning")
    jobs = lab.ranks(2, "launched:repeats_until_told")
    assert "[duplicate-samples]" in cancelling.finish(1).output
    wait_for(lambda: "[duplicate-samples]" in watching.output)
    assert watching.running and all(job.running for job in jobs)
    (lab.folder / "go-on").touch()
    finish(jobs)
    lines = watching.finish(1).output.splitlines()
    assert sum("[duplicate-samples]" in line for line in lines) == 1
    assert any(line.startswith("step 12, loss ") and line.endswith("ranks 0 and 1 exited") for line in lines)
    assert lines[-1] in ranktrace("check", lab.folder / "trace").output


def test_only_the_next_run_is_followed(lab):
    (lab.folder / "go-on").touch()
    finish(lab.ranks(2, "launched:repeats_until_told"))
    assert ranktrace("watch", lab.folder / "trace").status == 1
    watching = watch(lab, "--next", "--exit-on", "warning")
    lab.fork("launched:trains_alone").finish()
    assert "clean: no findings" in watching.finish().output


def test_a_command_that_records_nothing(lab):
    watching = watch(lab)
    lab.record(sys.executable, "-c", "pass").finish()
    assert "is empty" in watching.finish(3).errors


def test_a_paused_rank_gives_signs_of_life_and_a_killed_one_does_not(lab, monkeypatch):
    job = lab.fork("troubled:ends_by", "kill").until_it_says("waiting")
    lab.until_recorded(10)
    (events,) = lab.folder.glob("trace/*/events.arrow")
    stamps = set()

    def is_touched_with_nothing_written():
        now = events.stat()
        stamps.add((now.st_size, now.st_mtime_ns))
        return sum(size == now.st_size and now.st_mtime_ns - stamp > 10**9 for size, stamp in stamps)

    wait_for(is_touched_with_nothing_written)
    news = Watcher(lab.folder / "trace", False, [], {}).follow()
    assert next(news).endswith("rank 0 running")
    os.kill(job.pid, signal.SIGKILL)
    monkeypatch.setattr(status, "SILENT_SECONDS", 1)
    monkeypatch.setattr(follow, "GONE_SECONDS", 2)
    assert "rank 0 silent: killed" in [line for line in news if not isinstance(line, Finding)][-1]


@pytest.mark.parametrize(
    "arguments, reason", [([__file__], "is no folder"), (["x", "--ignore", "y"], "no rule named y")]
)
def test_bad_usage(arguments, reason):
    assert_refused(ranktrace("watch", *arguments), reason)

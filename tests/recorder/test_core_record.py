"""`ranktrace record` stays out of the way of its command. These commands do not import torch."""

import json
import os
import signal
import sys

import pytest

from tests.recorder.harness import RANKTRACE, wait_for

COUNTS_SIGNALS = """
import json, os, signal, sys, time

def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\\n")

for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda number, frame: say(got=number))
signal.signal(signal.SIGUSR2, lambda number, frame: sys.exit(9))
if sys.argv[1:]:
    os.setsid()
say(pid=os.getpid())
while True:
    time.sleep(0.01)
"""


def start(lab, *arguments):
    job = lab.record(sys.executable, "-c", COUNTS_SIGNALS, *arguments).until_it_says("pid")
    children = f"/proc/{job.pid}/task"
    if os.path.exists(children):  # its second thread starts last
        wait_for(lambda: len(os.listdir(children)) > 1)
    return job


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "send, arguments",
    [(os.kill, []), (os.killpg, []), (os.killpg, ["apart"])],
    ids=["to the recorder", "to the group", "to a group that the job has left"],
)
def test_each_signal_reaches_the_jobs_handler_once(lab, send, arguments):
    job = start(lab, *arguments)
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
    expected = []
    for number in numbers[:3]:
        send(job.pid, number)
        # The relay keeps its order, so a second copy would arrive before this one.
        expected += [number]
        wait_for(lambda: len(job.values("got")) >= len(expected))  # noqa: B023
        os.kill(job.pid, signal.SIGUSR1)
        expected += [signal.SIGUSR1]
        wait_for(lambda: len(job.values("got")) >= len(expected))  # noqa: B023
    os.kill(job.pid, signal.SIGUSR2)
    assert job.finish(9).values("got") == expected


def test_a_signal_to_the_group_that_comes_with_another_is_not_repeated(lab):
    job = start(lab)
    os.kill(job.pid, signal.SIGSTOP)
    os.killpg(job.pid, signal.SIGTERM)
    os.kill(job.pid, signal.SIGUSR1)
    os.kill(job.pid, signal.SIGCONT)
    wait_for(lambda: signal.SIGUSR1 in job.values("got"))
    os.kill(job.pid, signal.SIGUSR2)
    assert sorted(job.finish(9).values("got")) == sorted([signal.SIGUSR1, signal.SIGTERM])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_killing_the_recorder_kills_the_job(lab):
    job = start(lab)
    assert is_alive(pid := job.values("pid")[0])
    os.kill(job.pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize("script, status", [("exit 42", 42), ("kill -TERM $$", -15), ("kill -KILL $$", -9)])
def test_it_ends_as_the_job_did(lab, script, status):
    lab.record("sh", "-c", script).finish(status)
    (note,) = (lab.folder / "trace").iterdir()
    assert json.loads(note.read_text())["status"] == status


@pytest.mark.parametrize(
    "script", ["rm -r trace", 'for note in trace/*.json; do mkfifo "${note%.json}.part"; done'], ids=["gone", "stalled"]
)
def test_the_status_gets_out_whatever_became_of_the_folder(lab, script):
    assert not lab.record("sh", "-c", f"{script}; exit 6").finish(6).warnings


def test_a_folder_that_cannot_be_written_is_refused_before_the_job_starts(lab):
    (lab.folder / "file").touch()
    full = lab.command("sh", "-c", 'ulimit -f 0; exec "$@" 2>/dev/null', "-", *RANKTRACE, "record", "touch", "ran")
    blocked = lab.record("touch", "ran", trace="file/trace")
    full.finish(2)
    assert "The job was not started" in blocked.finish(2).errors
    assert not (lab.folder / "ran").exists()


def test_a_command_that_does_not_exist_leaves_no_launch_behind(lab):
    assert "cannot run no-such-command" in lab.record("no-such-command").finish(2).errors
    assert not list((lab.folder / "trace").iterdir())


def test_a_library_that_does_not_load_is_named_before_the_job_starts(lab):
    (lab.folder / "site").mkdir()
    (lab.folder / "site" / "xxhash.py").write_text("raise ImportError('built for another machine')")
    job = lab.record("touch", "ran", environment={"PYTHONPATH": str(lab.folder / "site")}).finish(2)
    assert "needs xxhash, which does not load (built for another machine)" in job.errors
    assert "-m pip install --upgrade xxhash" in job.errors and not (lab.folder / "ran").exists()


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (["--role", "user", "true"], "ROLE=MARKER"),
        (["--layout", "dp", "true"], "NAME=SIZE"),
        (["--"], "give the COMMAND"),
    ],
)
def test_bad_usage_is_refused(lab, arguments, reason):
    assert reason in lab.command(*RANKTRACE, "record", *arguments).finish(2).errors


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_commands_own_options_are_left_to_it(lab, separator):
    job = lab.command(*RANKTRACE, "record", "-o", "trace", *separator, "echo", "-o", "--", "--help", "--role")
    assert job.finish().output == "-o -- --help --role\n"

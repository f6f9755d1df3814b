"""A real Dask scheduler and two workers, each a process of its own, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import distributed
import pytest

from ranktrace_analyzer import Trace
from ranktrace_analyzer.derived.tokens import scan
from ranktrace_analyzer.parallel import cluster, sizes
from tests.support.commands import assert_refused, ranktrace
from tests.support.random_jobs import everything_said, record_random_job
from traces.cases import FOLDER

# Even with no dashboard, each has a small HTTP server.
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Dask:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def _start(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *arguments]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        self.processes.append(subprocess.Popen(command, cwd=self.folder, env=environment))

    def start(self):
        self._start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        for _ in range(2):
            self._start("worker", "--scheduler-file", "scheduler.json", "--nthreads", "1", "--no-nanny")
        file = self.folder / "scheduler.json"
        while not (file.exists() and file.read_text().rstrip().endswith("}")):
            assert self.processes[0].poll() is None
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    running = Dask(tmp_path_factory.mktemp("dask"))
    try:
        running.start()
        yield running
    finally:
        running.stop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return record_random_job(tmp_path_factory.mktemp("job") / "trace", seed=1)


@pytest.mark.parametrize("options", [(), ("--steps", "5:16")])
def test_the_command_prints_the_same(options, dask, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)  # and the workers are in another folder
    local = ranktrace("check", "trace", "--verbose", *options)
    assert local.status == 1
    assert ranktrace("check", "trace", "--verbose", *options, "--scheduler", dask.address) == local


def test_a_report_is_the_same(dask, folder, tmp_path):
    for name, options in {"local": (), "shared": ("--scheduler", dask.address)}.items():
        assert ranktrace("report", folder, "--text", "--losses", "-o", tmp_path / name, *options).status == 0
    local, shared = ((tmp_path / name).read_text().splitlines() for name in ("local", "shared"))
    assert shared == local and '<h2 id="timeline">' in "".join(local)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs a path that differs from process to process")
def test_a_worker_that_cannot_see_the_trace(dask, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    result = ranktrace("check", "/proc/self/cwd/trace", "--scheduler", dask.address)
    assert_refused(result, "cannot see /proc/self/cwd/trace; all must see the trace at that path")


def test_the_findings_are_the_same_when_a_worker_is_killed(dask, folder, tmp_path, monkeypatch):
    local, death = everything_said(Trace(folder).check()), tmp_path / "death"

    def scan_or_die(share, plan):
        from ranktrace_analyzer.derived.tokens.scan import _scan_share

        summaries = _scan_share(share, plan)
        if share.ranks == [1] and not death.exists():
            death.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return summaries

    monkeypatch.setattr(scan, "_scan_share", scan_or_die)
    monkeypatch.setattr(sizes, "SHARE_BYTES", 0)
    monkeypatch.setattr(sizes, "PIECE_ROWS", 64)
    assert everything_said(Trace(folder, scheduler=dask.address).check()) == local
    assert [worker.poll() for worker in dask.processes[1:]].count(-signal.SIGKILL) == 1


def test_a_scheduler_that_does_not_answer(folder, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert_refused(
            ranktrace("check", folder, "--scheduler", address), f"cannot reach a Dask scheduler at {address}"
        )


def test_without_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert_refused(ranktrace("check", folder, "--scheduler", "tcp://127.0.0.1:1"), "pip install 'dask[distributed]'")


def test_an_archive_is_not_for_a_cluster(dask):
    result = ranktrace("check", FOLDER / "padded-gather/broken.zip", "--scheduler", dask.address)
    assert_refused(result, "needs a trace folder")

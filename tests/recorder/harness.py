"""Starts jobs as real processes, and reads what they said and what was recorded."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from ranktrace_analyzer import RanktraceError, Trace

JOBS = Path(__file__).parent / "jobs"
RANKTRACE = [sys.executable, "-c", "from ranktrace_analyzer.cli import main; main()"]
# A cluster's Python may be older than the analyzer's. It needs torch and the recorder's libraries.
JOB_PYTHON = os.environ.get("JOB_PYTHON", sys.executable)
RUN_JOB = [JOB_PYTHON, str(JOBS / "run.py")]
PATIENCE_SECONDS = 120


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


class Job:
    def __init__(self, folder):
        self.files = folder / uuid.uuid4().hex[:8]
        self._file("out").touch()
        self._file("err").touch()

    def _file(self, suffix):
        return Path(f"{self.files}.{suffix}")

    def _number(self, suffix):
        wait_for(self._file(suffix).exists)
        return int(self._file(suffix).read_text())

    @property
    def pid(self):
        return self._number("pid")

    @property
    def status(self):
        """Waits for the job to end."""
        return self._number("status")

    @property
    def running(self):
        return not self._file("status").exists()

    @property
    def output(self):
        return self._file("out").read_text()

    @property
    def errors(self):
        return self._file("err").read_text()

    @property
    def warnings(self):
        lines = self.errors.splitlines()
        return [line for line in lines if line.startswith("ranktrace:") and "recording ended" not in line]

    @property
    def said(self):
        lines = self.output.split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith('{"')]

    def values(self, key):
        return [facts[key] for facts in self.said if key in facts]

    def until_it_says(self, key):
        wait_for(lambda: self.values(key) or not self.running)
        assert self.values(key), self.errors
        return self

    def finish(self, status=0):
        assert self.status == status, self.errors
        return self

    def kill(self):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


class Command(Job):
    def __init__(self, folder, command, environment):
        super().__init__(folder)
        with open(self._file("out"), "a") as out, open(self._file("err"), "a") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self._process = subprocess.Popen(
                command, cwd=folder, env=os.environ | environment, start_new_session=True, **streams
            )

    @property
    def pid(self):
        return self._process.pid

    @property
    def status(self):
        return self._process.wait(PATIENCE_SECONDS)

    @property
    def running(self):
        return self._process.poll() is None


class Server:
    def __init__(self, *modules, environment=None):
        command = [JOB_PYTHON, JOBS / "server.py", *modules]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, text=True, env=os.environ | (environment or {})
        )

    def request(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def close(self):
        self._process.communicate()


class Lab:
    """One test's jobs. They run in its folder, and record into `trace` there unless told otherwise."""

    def __init__(self, folder, find_server):
        self.folder, self._find_server = folder, find_server
        self._jobs = []

    def fork(self, *job, trace="trace", environment=None, **settings):
        """Start `module:function` with these arguments. With no `trace`, it is not recorded."""
        self._jobs.append(started := Job(self.folder))
        settings = trace and {"folder": str(self.folder / trace), **settings}
        self._find_server().request(job=job, files=str(started.files), environment=environment or {}, settings=settings)
        return started

    def ranks(self, world, *job, **settings):
        launch = uuid.uuid4().hex
        shared = {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1"}
        shared |= {"RENDEZVOUS": (self.folder / launch).as_uri()}
        return [
            self.fork(
                *job, environment=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, launch=launch, **settings
            )
            for rank in range(world)
        ]

    def command(self, *command, environment=None):
        self._jobs.append(started := Command(self.folder, command, environment or {}))
        return started

    def record(self, *command, trace="trace", options=(), environment=None):
        return self.command(*RANKTRACE, "record", "-o", trace, *options, "--", *command, environment=environment)

    def trace(self, name="trace", **options):
        return Trace(self.folder / name, **options)

    def batches(self, name="trace", rank=0, column="sample"):
        """What the trace says each batch held."""
        rows = self.trace(name).table("samples").filter(rank=rank).sort("pass_id", "batch", "slot").collect()
        return rows.group_by("pass_id", "batch", maintain_order=True).agg(column)[column].to_list()

    def until_recorded(self, batches):
        def is_recorded():
            with contextlib.suppress(RanktraceError):
                return len(self.trace().table("batches").collect()) >= batches

        wait_for(is_recorded)

    def close(self):
        for job in self._jobs:
            job.kill()


def finish(jobs):
    return [job.finish() for job in jobs]


def faults(report):
    return {finding.rule for finding in report.faults}


def passed(report):
    return {result.rule for result in report.rules if result.status == "passed"}


def assert_clean(trace):
    report = trace.check()
    assert report.verdict == "clean", report
    return report


def assert_inconclusive(trace):
    report = trace.check()
    assert (report.verdict, report.exit_code) == ("inconclusive", 3), report
    return report

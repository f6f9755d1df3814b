"""Runs the user's command with recording on, and stays out of its way."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue

from ranktrace.launch import LaunchError
from ranktrace.settings import Settings, unique_name

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SPREAD_SECONDS = 0.1  # a scheduler signals the processes of a job one at a time
_PATIENCE_SECONDS = 3.0


def _write_launch(settings: Settings, started: float, status: int | None) -> None:
    note = {"launch": settings.launch, "started": started, "status": status}
    target = Path(settings.folder, f"launch-{settings.launch}.json")
    # Renamed into place, so that a check of the running job never reads half of it.
    draft = target.with_suffix(f".{unique_name()}.part")
    draft.write_text(json.dumps(note))
    try:
        draft.replace(target)
    except OSError:
        # A mount that cannot rename shows a file only once it is whole, and may not let one be written again.
        (target if status is None else target.with_suffix(".ended.json")).write_text(json.dumps(note))
        with contextlib.suppress(OSError):
            draft.unlink()


class _Relay:
    """Passes on the signals that were sent to this process alone.

    One sent to the whole group, as by Ctrl-C or a scheduler, has reached the job already, and a second would cut its
    clean-up short. An idle shell in the group tells the two apart: it dies only of the group's. It also kills the
    job when its input closes, which is how SIGKILL is passed on.
    """

    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._signals: SimpleQueue[int | None] = SimpleQueue()
        self._sent_to_group: set[int] = set()
        for name in _FORWARDED:
            signal.signal(getattr(signal, name), lambda number, frame: self._signals.put(number))
        self._witness = self._new_witness()

    def until_the_job_ends(self) -> int:
        # The thread blocks these signals: one that it took would not wake the main thread, which runs the handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in _FORWARDED])
        threading.Thread(target=self._wait_for_job, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        while (number := self._signals.get()) is not None:
            if not self._reached_the_job(number):
                self._job.send_signal(number)
        return self._job.wait()

    def _wait_for_job(self) -> None:
        self._job.wait()
        self._signals.put(None)

    def close(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.communicate()

    def _new_witness(self) -> subprocess.Popen[bytes] | None:
        script = f"ulimit -c 0; while read line; do echo; done; kill -9 {self._job.pid}"
        with contextlib.suppress(OSError):
            pipe = subprocess.PIPE
            return subprocess.Popen(["/bin/sh", "-c", script], 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        return None

    def _reached_the_job(self, number: int) -> bool:
        if number not in self._sent_to_group:
            self._ask_witness()
        sent_to_group = number in self._sent_to_group
        # Signals that come together are handled in the order of their numbers, so the witness's may still be queued.
        self._sent_to_group = set() if self._signals.empty() else self._sent_to_group - {number}
        with contextlib.suppress(OSError):
            return sent_to_group and os.getpgid(self._job.pid) == os.getpgrp()
        return False

    def _ask_witness(self) -> None:
        witness = self._witness
        if witness is None or witness.stdin is None or witness.stdout is None:
            return
        time.sleep(_SPREAD_SECONDS)
        # However busy the machine is, a process with a fatal signal pending cannot answer.
        with contextlib.suppress(OSError):
            witness.stdin.write(b"\n")
            if not select.select([witness.stdout], [], [], _PATIENCE_SECONDS)[0] or witness.stdout.read(1):
                return
        witness.communicate()
        self._witness = self._new_witness()
        self._sent_to_group.add(-witness.returncode)


def wait_for(job: subprocess.Popen[bytes]) -> int:
    if sys.platform == "win32":  # its console sends Ctrl-C to every process, and it has no other signal to pass on
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return job.wait()
    with contextlib.closing(_Relay(job)) as relay:
        return relay.until_the_job_ends()


def _write_status(settings: Settings, started: float, status: int) -> None:
    with contextlib.suppress(OSError):  # the recorder has already warned of a folder that is full or gone
        _write_launch(settings, started, status)


def launch(
    command: Sequence[str],
    settings: Settings,
    tokenizer: object = None,
    wait: Callable[[subprocess.Popen[bytes]], int] = wait_for,
    output: int | None = None,
) -> int:
    """Returns the command's exit status, which is negative if a signal ended it. `output` replaces its stdout."""
    started = time.time()
    try:
        os.makedirs(settings.folder, exist_ok=True)
        _write_launch(settings, started, None)
        if tokenizer:
            Path(settings.folder, f"tokenizer-{settings.launch}.json").write_text(json.dumps(tokenizer))
    except OSError as error:
        raise LaunchError(f"cannot write to {settings.folder}: {error.strerror}. The job was not started") from None
    try:
        # Launchers and schedulers pass open descriptors to the job.
        environment = os.environ | settings.environment(os.environ)
        job = subprocess.Popen(command, stdout=output, env=environment, close_fds=False)
    except OSError as error:
        with contextlib.suppress(OSError):
            Path(settings.folder, f"launch-{settings.launch}.json").unlink()
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
    status = wait(job)
    # In a thread, so that a stalled filesystem cannot keep the job's status from its caller.
    writing = threading.Thread(target=_write_status, args=(settings, started, status), daemon=True)
    writing.start()
    writing.join(_PATIENCE_SECONDS)
    return status


def die_by_signal(number: int) -> None:
    """End as the job did, so that a shell or a scheduler sees the same end."""
    import resource  # only where jobs die by signals

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a second core file would replace the job's
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)

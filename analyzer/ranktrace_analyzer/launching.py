"""Runs the user's command with recording on, and stays out of its way."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from ranktrace.settings import Settings
from ranktrace_analyzer.errors import RanktraceError

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


def _write_launch(settings: Settings, started: float, status: int | None) -> None:
    note = {"launch": settings.launch, "started": started, "status": status}
    target = Path(settings.folder, f"launch-{settings.launch}.json")
    # Renamed into place, so that a check of the running job never reads half of it.
    draft = target.with_suffix(".part")
    draft.write_text(json.dumps(note))
    draft.replace(target)


def _owns_terminal() -> bool:
    with contextlib.suppress(OSError, AttributeError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _forward_signals(job: subprocess.Popen[bytes]) -> None:
    def forward(number: int, frame: FrameType | None) -> None:
        # The terminal has already sent Ctrl-C to the job, and a second one would cut its clean-up short.
        if not (signal.Signals(number).name in _FROM_KEYBOARD and _owns_terminal()):
            job.send_signal(number)

    for name in _FORWARDED:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), forward)


def launch(command: Sequence[str], settings: Settings) -> int:
    """Returns the command's exit status, which is negative if a signal ended it."""
    started = time.time()
    try:
        os.makedirs(settings.folder, exist_ok=True)
        _write_launch(settings, started, None)
    except OSError as error:
        raise RanktraceError(f"cannot write to {settings.folder}: {error.strerror}. The job was not started") from None
    try:
        # Launchers and schedulers pass open descriptors to the job.
        job = subprocess.Popen(command, env=os.environ | settings.environment(os.environ), close_fds=False)
    except OSError as error:
        Path(settings.folder, f"launch-{settings.launch}.json").unlink()
        raise RanktraceError(f"cannot run {command[0]}: {error.strerror}") from None
    _forward_signals(job)
    status = job.wait()
    with contextlib.suppress(OSError):  # the recorder has already warned of a folder that is full or gone
        _write_launch(settings, started, status)
    return status

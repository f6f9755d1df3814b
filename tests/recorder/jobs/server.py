"""Imports the modules that it is given, then forks a job for each line of its input. That saves seconds a job.

Unlike a child of multiprocessing, such a job ends as a script does: with exit handlers, and a status of its own.
"""

import gc
import importlib
import json
import os
import signal
import sys
from pathlib import Path

from run import run

from ranktrace import activation
from ranktrace.settings import Settings


def publish(path, number):
    Path(f"{path}.part").write_text(str(number))
    os.replace(f"{path}.part", path)


def wait_for_request():
    """Returns only in a job."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            request = json.loads(line)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (job := os.fork()) == 0:
                os.setpgrp()
                publish(f"{request['files']}.pid", os.getpid())
                return request
            publish(f"{request['files']}.status", os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
            os._exit(0)
    os._exit(0)


def main():
    for module in sys.argv[1:]:
        importlib.import_module(module)
    activation.stop()  # hooks that went in during the imports stay
    os.environ.pop("RANKTRACE", None)
    gc.freeze()
    request = wait_for_request()
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{request['files']}.{suffix}", os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(os.path.dirname(request["files"]))
    os.environ.update(request["environment"])
    if request["settings"]:
        activation.start(Settings(**request["settings"]))
    run(*request["job"])


if __name__ == "__main__":
    main()

"""Runs the `ranktrace` command in this process, through its real entry point."""

import contextlib
import io
import signal
import sys
from typing import NamedTuple
from unittest import mock

from ranktrace_analyzer.cli import main


class Result(NamedTuple):
    status: int
    output: str
    errors: str


def ranktrace(*arguments):
    output, errors, status = io.StringIO(), io.StringIO(), 0
    on_broken_pipe = signal.getsignal(signal.SIGPIPE)
    with mock.patch.object(sys, "argv", ["ranktrace", *map(str, arguments)]):
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
                main()
        except SystemExit as ending:
            status = ending.code
        finally:
            signal.signal(signal.SIGPIPE, on_broken_pipe)
    return Result(status, output.getvalue(), errors.getvalue())


def assert_refused(result, reason):
    assert (result.status, result.output, result.errors.count("\n")) == (2, "", 1), result
    assert reason in result.errors and "failed with" not in result.errors, result

import argparse
import contextlib
import dataclasses
import functools
import shlex
import signal
import subprocess
import threading
from pathlib import Path

import click

from ranktrace.launch import LaunchError
from ranktrace.launch.command import parse, recording_parser
from ranktrace.launch.libraries import require_libraries
from ranktrace.launch.running import launch, wait_for
from ranktrace.settings import ENDLESS_BATCHES
from ranktrace_analyzer.commands.check import STYLES, print_report
from ranktrace_analyzer.commands.options import Unparsed
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.interpreting.tokenizer_files import read_tokenizer

SUMMARY = "Run COMMAND for its first steps, read the rest of its data without the model, stop it, and check it."
DEFAULT_STEPS = 3
_POLL_SECONDS = 0.05
_STDERR = 2


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number, 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = recording_parser("preflight", f"{SUMMARY} Exits as `check` does.", "ranktrace-preflight")
    add = parser.add_argument
    add("--steps", default=DEFAULT_STEPS, type=_positive, metavar="N", help="Optimizer steps. Default: %(default)s.")
    limit = f"The most to read of a loader. Default: all, or {ENDLESS_BATCHES} where it may have no end."
    add("--max-batches", type=_positive, metavar="N", help=limit)
    add("--format", choices=STYLES, default="text", help="Of the report. Default: %(default)s.")
    add("-v", "--verbose", action="store_true", help="Give what each rule verified, or why it did not run.")
    return parser


def _all_ranks_are_done(file: Path) -> bool:
    counts = [int(line) for line in file.read_text().split()] if file.exists() else []
    return len(counts) >= max(counts, default=1)


def _kill_tree(job: subprocess.Popen[bytes]) -> None:
    """All are frozen first, so that none sees another end and runs what follows the training."""
    import psutil

    processes = []
    with contextlib.suppress(psutil.Error):
        processes = [root := psutil.Process(job.pid), *root.children(recursive=True)]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                action(process)


def _wait_and_end(file: Path, job: subprocess.Popen[bytes]) -> int:
    """The ranks have closed their traces and ended their workers by the time that they are killed."""
    has_ended, was_stopped = threading.Event(), threading.Event()

    def watch() -> None:
        if hasattr(signal, "pthread_sigmask"):  # a signal that this thread took would not be passed on to the job
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not has_ended.wait(_POLL_SECONDS):
            if _all_ranks_are_done(file):
                was_stopped.set()
                _kill_tree(job)
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    status = wait_for(job)
    has_ended.set()
    watcher.join()
    return 0 if was_stopped.is_set() else status


@click.command(cls=Unparsed, help=SUMMARY)
@click.pass_context
def preflight(context: click.Context) -> None:
    options, settings = parse(_parser(), context.args)
    settings = dataclasses.replace(settings, preflight_steps=options.steps, preflight_batches=options.max_batches)
    tokenizer = options.tokenizer and read_tokenizer(options.tokenizer)
    try:
        require_libraries(options.command)
        changes = f"it stops the job after {count_of(options.steps, 'step')}, before any end-of-training code"
        click.echo(f"ranktrace: preflight changes the run: {changes}", err=True)
        wait = functools.partial(_wait_and_end, Path(settings.preflight_file))
        launch(options.command, settings, tokenizer, wait, output=_STDERR)
    except LaunchError as error:
        raise RanktraceError(str(error)) from None
    click.echo(f"ranktrace: preflight ended. To look around: ranktrace show {shlex.quote(options.output)}", err=True)
    print_report(Path(options.output), options.format, options.verbose)

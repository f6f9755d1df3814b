"""The `ranktrace` command. Errors become a line and an exit code here, and nowhere else."""

import io
import os
import signal
import sys

import click

from ranktrace.settings import __version__
from ranktrace_analyzer.commands.bundle import bundle
from ranktrace_analyzer.commands.check import check
from ranktrace_analyzer.commands.diff import diff
from ranktrace_analyzer.commands.explain import explain
from ranktrace_analyzer.commands.preflight import preflight
from ranktrace_analyzer.commands.record import record
from ranktrace_analyzer.commands.report import report
from ranktrace_analyzer.commands.show import show
from ranktrace_analyzer.commands.watch import watch
from ranktrace_analyzer.errors import EmptyTraceError, RanktraceError
from ranktrace_analyzer.findings.wording import printable

UNREADABLE, INCONCLUSIVE, INTERRUPTED = 2, 3, 130


@click.group(
    commands=[preflight, record, watch, check, show, diff, report, bundle, explain],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ranktrace")
@click.pass_context
def ranktrace(context: click.Context) -> None:
    """Find silent data faults in distributed PyTorch runs."""
    # End quietly under `head`, as other tools do. Those that run a job must outlive its pipes.
    if context.invoked_subcommand not in ("record", "preflight") and hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def _fail(message: str, status: int) -> None:
    click.echo(f"ranktrace: {printable(message)[:1000]}", err=True)
    sys.exit(status)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        ranktrace(standalone_mode=False, color=False if os.environ.get("NO_COLOR") else None)
    except click.ClickException as error:
        error.show()
        sys.exit(UNREADABLE)
    except click.Abort:
        sys.exit(INTERRUPTED)
    except RanktraceError as error:
        _fail(str(error), INCONCLUSIVE if isinstance(error, EmptyTraceError) else UNREADABLE)
    except SystemExit:
        raise
    except BaseException as error:  # a panic in polars is not an Exception
        if os.environ.get("RANKTRACE_DEBUG"):
            raise
        _fail(f"failed with {type(error).__name__}: {error}. RANKTRACE_DEBUG=1 shows where", UNREADABLE)

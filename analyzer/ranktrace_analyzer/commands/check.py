import json
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from ranktrace_analyzer.commands.options import (
    after_option,
    ignore_option,
    reading_options,
    scheduler_option,
    split_names,
    steps_option,
    text_option,
    trace_argument,
)
from ranktrace_analyzer.commands.progress import progress
from ranktrace_analyzer.errors import EmptyTraceError

STYLES = ("text", "json", "markdown")


@click.command()
@trace_argument
@click.option("--format", "style", type=click.Choice(STYLES), default="text", show_default=True)
@click.option("--select", multiple=True, callback=split_names, metavar="RULE", help="Run only these rules.")
@ignore_option
@click.option("--require", multiple=True, callback=split_names, metavar="RULE", help="Inconclusive if it is skipped.")
@click.option("-v", "--verbose", is_flag=True, help="Give what each rule verified, or why it did not run.")
@after_option
@text_option
@steps_option
@scheduler_option
@reading_options
def check(
    trace: Path,
    style: str,
    select: list[str],
    ignore: list[str],
    require: list[str],
    verbose: bool,
    after: Path | None,
    text: bool,
    **reading: Any,
) -> None:
    """Find data faults in a trace folder or a bundle.

    Exits 0 if clean, 1 on any error or warning, 2 if it cannot read the trace, and 3 if inconclusive.
    Markdown is made for a public issue, so without --text it quotes nothing that a default bundle would not.
    """
    print_report(
        trace, style, verbose, text, {"select": select, "ignore": ignore, "require": require}, after=after, **reading
    )


def print_report(
    trace: Path, style: str, verbose: bool, text: bool = False, rules: dict[str, Any] | None = None, **reading: Any
) -> NoReturn:
    """Exits with the verdict's status. `rules` holds the options of `Trace.check`."""
    from ranktrace_analyzer.checking.checker import Report
    from ranktrace_analyzer.trace import Trace

    is_public = style == "markdown" and not text
    with progress("checking") as step:
        try:
            opened = Trace(trace, **reading)
            opened = opened.redacted() if is_public else opened
            report = opened.check(**rules or {}, on_rule=step)
        except EmptyTraceError as error:
            if style == "text":
                raise
            report = Report([], [], ["the trace is empty" if is_public else str(error)])
    if style == "json":
        from ranktrace_analyzer.rendering.as_json import report_as_json

        click.echo(json.dumps(report_as_json(report), indent=2, default=int))
    elif style == "markdown":
        from ranktrace_analyzer.rendering.markdown import render_markdown

        click.echo(render_markdown(report))
    else:
        from ranktrace_analyzer.rendering.text import render_report

        click.echo(render_report(report, colour=True, verbose=verbose))
    sys.exit(report.exit_code)

import sys
from pathlib import Path
from typing import Any

import click

from ranktrace_analyzer.commands.options import after_option, ignore_option, reading_options
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.wording import printable

_AT_LEAST = {"warning": ("warning", "error"), "error": ("error",), None: ()}


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), metavar="DIR")
@click.option("--exit-on", type=click.Choice(["warning", "error"]), help="Exit with 1 at the first such finding.")
@click.option("--next", "only_new", is_flag=True, help="Pass over the run that DIR holds, and wait for another.")
@ignore_option
@after_option
@reading_options
def watch(folder: Path, exit_on: str | None, only_new: bool, ignore: list[str], **reading: Any) -> None:
    """Follow a job as it runs, or wait for it to start, and print each finding once.

    It ends with the verdict and exit status of `check`. It never signals the job.
    """
    from ranktrace_analyzer.rendering.text import render_finding, render_summary
    from ranktrace_analyzer.rules import built_in_rules, find_rule
    from ranktrace_analyzer.trace import Trace
    from ranktrace_analyzer.watching.follow import Watcher

    if folder.exists() and not folder.is_dir():
        raise RanktraceError(f"{folder} is no folder, so no job can write to it; use `ranktrace check`")
    for name in ignore:
        find_rule(name, built_in_rules())
    watcher = Watcher(folder, only_new, ignore, reading)
    click.echo(f"ranktrace: watching {printable(str(folder))}", err=True)
    for news in watcher.follow():
        click.echo(printable(news) if isinstance(news, str) else f"\n{render_finding(news, news.attempt)}\n")
        if not isinstance(news, str) and news.severity in _AT_LEAST[exit_on]:
            sys.exit(1)
    trace = Trace(folder, **reading)
    report = trace.check(ignore=ignore)
    for finding in watcher.teller.remaining(trace, report.findings):
        click.echo(f"\n{render_finding(finding, report.attempts)}\n")
    click.echo(render_summary(report))
    sys.exit(report.exit_code)

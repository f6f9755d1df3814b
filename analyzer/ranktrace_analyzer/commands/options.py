"""Arguments and options that several commands share."""

import argparse
from pathlib import Path

import click

from ranktrace.launch.command import LAYOUT_HELP, parse_layout
from ranktrace_analyzer.errors import RanktraceError


def _parse_layout(context: click.Context, option: click.Parameter, value: str | None) -> dict[str, int]:
    try:
        return parse_layout(value or "")
    except argparse.ArgumentTypeError as error:
        raise click.BadParameter(str(error)) from None


trace_argument = click.argument("trace", type=click.Path(path_type=Path))
layout_option = click.option("--layout", callback=_parse_layout, metavar="dp=4,tp=2", help=LAYOUT_HELP)
run_option = click.option(
    "--run", "run_number", type=int, metavar="N", help="Which run, where a folder holds several. Default: the latest."
)
after_option = click.option(
    "--after", type=click.Path(path_type=Path), metavar="EARLIER", help="The trace that this run resumed."
)
text_option = click.option("--text", is_flag=True, help="Quote sample text and exception messages in what is shared.")
force_option = click.option("--force", is_flag=True, help="Overwrite the output file.")


def refuse_to_overwrite(output: Path, force: bool) -> None:
    if output.exists() and not force:
        raise RanktraceError(f"{output} already exists; add --force to overwrite it")

"""Arguments and options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ranktrace.launch.command import (
    FIELD_HELP,
    LAYOUT_HELP,
    ROLE_HELP,
    TOKENIZER_HELP,
    parse_field,
    parse_layout,
    parse_role,
)
from ranktrace_analyzer.errors import RanktraceError


class Unparsed(click.Command):
    """For a command whose options the recorder reads."""

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        context.args = arguments
        return arguments


def _parsed(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(context: click.Context, option: click.Parameter, value: Any) -> Any:
        try:
            return dict(map(parse, value)) if option.multiple else parse(value or "")
        except argparse.ArgumentTypeError as error:
            raise click.BadParameter(str(error)) from None

    return callback


_READING = [
    click.option("--layout", callback=_parsed(parse_layout), metavar="dp=4,tp=2", help=LAYOUT_HELP),
    click.option(
        "--field", "fields", multiple=True, callback=_parsed(parse_field), metavar="ROLE=NAME", help=FIELD_HELP
    ),
    click.option("--role", "roles", multiple=True, callback=_parsed(parse_role), metavar="ROLE=MARKER", help=ROLE_HELP),
    click.option("--tokenizer", type=click.Path(path_type=Path), metavar="PATH", help=TOKENIZER_HELP),
    click.option("--run", type=int, metavar="N", help="Which run, where a folder holds several. Default: the latest."),
]


def reading_options(command: Any) -> Any:
    """Those that say how to read a trace. They are `Trace`'s keyword arguments."""
    for option in reversed(_READING):
        command = option(command)
    return command


def split_names(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


ignore_option = click.option(
    "--ignore", multiple=True, callback=split_names, metavar="RULE", help="Leave these rules out."
)
trace_argument = click.argument("trace", type=click.Path(path_type=Path))
after_option = click.option(
    "--after", type=click.Path(path_type=Path), metavar="EARLIER", help="The trace that this run resumed."
)
steps_option = click.option(
    "--steps", metavar="FIRST:LAST", help="Read only these optimizer steps, both included. Either may be left out."
)
scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Do the reading on the workers of this Dask scheduler, which see the trace at the same path.",
)
text_option = click.option("--text", is_flag=True, help="Quote sample text and exception messages in what is shared.")
losses_option = click.option("--losses", is_flag=True, help="Include the losses and gradient norms.")
force_option = click.option("--force", is_flag=True, help="Overwrite the output file.")


def refuse_to_overwrite(output: Path, force: bool) -> None:
    if output.exists() and not force:
        raise RanktraceError(f"{output} already exists; add --force to overwrite it")

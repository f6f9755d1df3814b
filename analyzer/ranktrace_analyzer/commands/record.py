import click

from ranktrace.launch import command
from ranktrace_analyzer.interpreting.tokenizer_files import read_tokenizer


class _Unparsed(click.Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        context.args = arguments
        return arguments


@click.command(cls=_Unparsed, help=command.SUMMARY)
@click.pass_context
def record(context: click.Context) -> None:
    # The recorder reads the options, so that an install without the analyzer has the same ones.
    command.record(context.args, read_tokenizer)

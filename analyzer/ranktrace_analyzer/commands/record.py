import click

from ranktrace.launch import command
from ranktrace_analyzer.commands.options import Unparsed
from ranktrace_analyzer.interpreting.tokenizer_files import read_tokenizer


@click.command(cls=Unparsed, help=command.SUMMARY)
@click.pass_context
def record(context: click.Context) -> None:
    # The recorder reads the options, so that an install without the analyzer has the same ones.
    command.record(context.args, read_tokenizer)

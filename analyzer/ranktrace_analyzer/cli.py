"""The `ranktrace` command."""

import click

from ranktrace_analyzer.commands.record import record


@click.group()
def main() -> None:
    pass


main.add_command(record)

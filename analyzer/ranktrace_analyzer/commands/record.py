import contextlib
import os
import shlex
import sys

import click

from ranktrace.settings import DEFAULT_TOKEN_CAP, Settings
from ranktrace_analyzer.commands.options import layout_option
from ranktrace_analyzer.launching import die_by_signal, launch


def _parse_roles(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [value.partition("=") for value in values]
    if not all(role.isidentifier() and marker.strip() for role, _, marker in pairs):
        raise click.BadParameter("write ROLE=MARKER, as in user=USER:")
    return {role: marker for role, _, marker in pairs}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", default="ranktrace-run", show_default=True, metavar="DIR", help="Folder to add to.")
@click.option("--run-id", help="A name that ties together the nodes of one run.")
@click.option("--role", multiple=True, callback=_parse_roles, metavar="ROLE=MARKER", help="Text that begins a turn.")
@click.option("--id-field", metavar="NAME", help="The field that holds each sample's own id.")
@layout_option
@click.option(
    "--token-cap",
    type=click.IntRange(0),
    default=DEFAULT_TOKEN_CAP // 2**20,
    show_default=True,
    metavar="MIB",
    help="Token storage for each rank.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def record(
    output: str,
    run_id: str | None,
    role: dict[str, str],
    id_field: str | None,
    layout: dict[str, int],
    token_cap: int,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND, unedited, and record where its samples go. Exits with its status."""
    settings = Settings(
        os.path.abspath(output),
        run_id=run_id,
        roles=role,
        id_field=id_field,
        layout=list(layout.items()),
        token_cap=token_cap * 2**20,
    )
    status = launch(command, settings)
    with contextlib.suppress(OSError):
        click.echo(f"ranktrace: recording ended. Next: ranktrace check {shlex.quote(output)}", err=True)
    if status < 0:
        die_by_signal(-status)
    sys.exit(status)

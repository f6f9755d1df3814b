import json
import sys
from pathlib import Path

import click

from ranktrace_analyzer.commands.progress import progress


@click.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option("--format", "style", type=click.Choice(["text", "json"]), default="text", show_default=True)
def diff(a: Path, b: Path, style: str) -> None:
    """Show where two runs first part, and in what: settings, samples, order, tokens, masks, results and losses.

    Exits 0 if equal, 1 if different, 2 if it cannot read a trace, and 3 if inconclusive.
    """
    from ranktrace_analyzer.comparing import compare
    from ranktrace_analyzer.rendering import comparison as rendering

    with progress("comparing") as step:
        comparison = compare.diff(a, b, on_step=step)
    if style == "json":
        click.echo(json.dumps(rendering.comparison_as_json(comparison), indent=2, default=int))
    else:
        click.echo(rendering.render_comparison(comparison, colour=True))
    sys.exit(comparison.exit_code)

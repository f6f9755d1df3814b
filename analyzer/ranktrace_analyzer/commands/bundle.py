import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ranktrace_analyzer.commands.options import (
    force_option,
    losses_option,
    reading_options,
    refuse_to_overwrite,
    scheduler_option,
    steps_option,
    trace_argument,
)
from ranktrace_analyzer.commands.progress import progress
from ranktrace_analyzer.findings.wording import count_of, printable
from ranktrace_analyzer.reading.window_steps import name_steps

if TYPE_CHECKING:
    from ranktrace_analyzer.bundling.bundle import Bundle, Text

_STRUCTURE = (
    "which indices were drawn, filtered out and saved, and in what order; lengths, masks and shapes; the template's "
    "special tokens and role names; the code's names for fields, classes, functions and files; sampler settings and "
    "library versions; the type and place of a failure; and what the findings say"
)
_NEVER = "exception messages, source code, the chat template, paths, arguments, the environment, or host and user names"


def _disclosure(bundle: Bundle, steps: range | None) -> dict[str, str]:
    whose = {"findings": f"the {count_of(bundle.text_samples, 'sample')} in findings", "all": "EVERY sample"}
    lines = {"It discloses": _STRUCTURE}
    if bundle.text == "none" or (bundle.text == "findings" and not bundle.text_samples):
        lines["It does not hold"] = f"sample text, labels, targets, ids or predictions, or which are equal; {_NEVER}"
    else:
        lines["It ALSO discloses"] = f"the text, labels and ids of {whose[bundle.text]}, and the tokenizer"
        lines["It does not hold"] = _NEVER
    if bundle.has_losses:
        lines["With --losses, it discloses"] = "the loss of each batch and sample, its weights, and gradient norms"
    else:
        lines["It does not hold"] = f"losses; {lines['It does not hold']}"
    if steps is not None:
        lines["It is a window"] = f"it holds only {name_steps(steps)}, and says so to whoever opens it"
    if bundle.left_out:
        judged = "full run's" if steps is None else "window's"
        lines["It was cut to size"] = f"it carries the {judged} findings, but {printable(bundle.left_out)}"
    return lines


@click.command()
@trace_argument
@click.option("-o", "--output", type=click.Path(path_type=Path), default="ranktrace-bundle.zip", show_default=True)
@click.option(
    "--text",
    type=click.Choice(["none", "findings", "all"]),
    default="none",
    show_default=True,
    help="Whose text to include.",
)
@click.option(
    "--max-size", type=click.FloatRange(0), default=25, show_default=True, metavar="MB", help="0 for no limit."
)
@losses_option
@steps_option
@scheduler_option
@reading_options
@force_option
def bundle(
    trace: Path,
    output: Path,
    text: Text,
    max_size: float,
    losses: bool,
    force: bool,
    **reading: Any,
) -> None:
    """Write one zip that is safe to attach to a public bug report."""
    from ranktrace_analyzer.bundling.bundle import write_bundle
    from ranktrace_analyzer.trace import Trace

    refuse_to_overwrite(output, force)
    with progress("bundling") as step:
        opened = Trace(trace, **reading)
        written = write_bundle(opened, output, text, int(max_size * 1e6) or None, step, losses)
    size = f"{written.size / 1e6:,.1f} MB" if written.size >= 1e6 else f"{written.size / 1e3:,.0f} kB"
    click.echo(f"Wrote {printable(str(output))} ({size}).")
    for title, entry in _disclosure(written, opened.steps).items():
        click.echo(textwrap.fill(f"{title}: {entry}.", 116, subsequent_indent="    "))
    click.echo(f"See what a maintainer will see: ranktrace check {printable(shlex.quote(str(output)))}")

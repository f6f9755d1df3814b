import textwrap
from pathlib import Path
from typing import Any

import click

from ranktrace_analyzer.commands.options import (
    after_option,
    force_option,
    losses_option,
    reading_options,
    refuse_to_overwrite,
    scheduler_option,
    steps_option,
    text_option,
    trace_argument,
)
from ranktrace_analyzer.commands.progress import progress
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.wording import printable

_REDACTED = (
    "It is redacted: it quotes no sample text, label, sample id, exception message, source line or path, and shows "
    "nothing that a bundle with the same options would not."
)
_WITH_TEXT = "It may QUOTE {}. Read it before you post it."


@click.command()
@trace_argument
@click.option("-o", "--output", type=click.Path(path_type=Path), default="ranktrace-report.html", show_default=True)
@text_option
@losses_option
@after_option
@steps_option
@scheduler_option
@reading_options
@force_option
def report(
    trace: Path,
    output: Path,
    text: bool,
    losses: bool,
    after: Path | None,
    force: bool,
    **reading: Any,
) -> None:
    """Write the findings and a timeline of the run as one HTML page that opens offline.

    It is redacted as a default bundle is: --text and --losses add those. A bundle made with text is shown as it is.
    """
    from ranktrace_analyzer.rendering.html import render_html
    from ranktrace_analyzer.rendering.text import summary_line
    from ranktrace_analyzer.showing.pictures import overview
    from ranktrace_analyzer.showing.timeline.whole import timeline
    from ranktrace_analyzer.trace import Trace

    refuse_to_overwrite(output, force)
    with progress("reporting") as step:
        opened = Trace(trace, after=after, **reading)
        shown = opened if text or opened.text_was_chosen else opened.redacted(losses)
        checked = shown.check(on_rule=step)
        step("drawing")
        with_losses = losses or (opened.text_was_chosen and opened.losses_were_chosen)
        by_step = timeline(shown.attempts, checked.findings, with_losses)
        page = render_html(checked, overview(shown.run, with_losses), by_step, shown.holds_text).encode()
    try:
        output.write_bytes(page)
    except OSError as error:
        raise RanktraceError(f"cannot write {output}: {error.strerror}") from None
    click.echo(
        f"Wrote {printable(str(output))} ({len(page) / 1e3:,.0f} kB). {checked.verdict}: {summary_line(checked)}"
    )
    if shown.holds_text:
        what = "the text that the bundle holds" if opened.is_bundle else "sample text, ids, messages and source lines"
        click.echo(_WITH_TEXT.format(what))
    else:
        click.echo(textwrap.fill(_REDACTED if opened.is_bundle else f"{_REDACTED} --text adds the quotations.", 116))
    if (losses or shown.holds_text) and opened.run.has_losses:
        click.echo("It may also give losses.")
    # The page was written, whatever its verdict. Only a rule that broke is this command's failure.
    if broken := [result.rule for result in checked.rules if result.broke]:
        raise RanktraceError(f"{', '.join(broken)} failed to run; the page says why")

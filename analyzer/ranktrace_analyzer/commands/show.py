from pathlib import Path
from typing import Any

import click

from ranktrace_analyzer.commands.options import reading_options, scheduler_option, steps_option, trace_argument
from ranktrace_analyzer.commands.progress import progress
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.wording import printable


@click.command()
@trace_argument
@click.option("--sample", metavar="N", help="Every delivery of this dataset index or sample id: text and loss.")
@click.option("--step", type=click.IntRange(0, 2**62), metavar="N", help="The samples of this optimizer step, by loss.")
@click.option("--worst", is_flag=True, help="The samples with the highest loss for their time.")
@click.option("--rank", type=click.IntRange(0, 2**30), metavar="N", help="Only this rank. With --step, adds the text.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Which attempt of a restarted run. Default: last.")
@steps_option
@scheduler_option
@reading_options
def show(
    trace: Path,
    sample: str | None,
    step: int | None,
    worst: bool,
    rank: int | None,
    attempt: int | None,
    **reading: Any,
) -> None:
    """Show a run at a glance, one sample, one step, or the samples with the highest losses."""
    from ranktrace_analyzer.reading.window_steps import name_steps
    from ranktrace_analyzer.rendering.text_evidence import render_evidence
    from ranktrace_analyzer.showing.losses import worst_sections
    from ranktrace_analyzer.showing.overview import overview
    from ranktrace_analyzer.showing.places import sample_sections, step_sections
    from ranktrace_analyzer.trace import Trace

    if (sample is not None) + (step is not None) + worst > 1:
        raise click.UsageError("give only one of --sample, --step and --worst")
    if rank is not None and sample is None and step is None:
        raise click.UsageError("--rank goes with --sample or --step")
    with progress("reading"):
        opened = Trace(trace, **reading)
        if attempt is not None and attempt > len(opened.attempts):
            raise RanktraceError(f"there is no attempt {attempt}: the run has {len(opened.attempts)}")
        run = opened.run if attempt is None else opened.attempts[attempt - 1]
        if opened.steps is not None and run.window == range(0):
            raise RanktraceError(f"attempt {opened.attempts.index(run) + 1} has nothing in {name_steps(opened.steps)}")
        if sample is None and step is None and not worst:
            blocks = [(heading, _aligned(facts)) for heading, facts in overview(run).items()]
        else:
            if sample is not None:
                sections = sample_sections(run, sample, rank)
            else:
                sections = worst_sections(run) if step is None else step_sections(run, step, rank)
            blocks = [(heading, [line for each in own for line in render_evidence(each)]) for heading, own in sections]
    if opened.steps is not None:
        blocks.insert(0, (f"only {name_steps(opened.steps)}", []))
    if len(opened.attempts) > 1:
        blocks.insert(0, (f"attempt {opened.attempts.index(run) + 1} of {len(opened.attempts)}", []))
    texts = (
        [click.style(printable(heading), bold=True), *(f"  {line}".rstrip() for line in lines)]
        for heading, lines in blocks
    )
    click.echo("\n\n".join(map("\n".join, texts)))


def _aligned(facts: list[tuple[str, str]]) -> list[str]:
    width = max((len(label) for label, _ in facts), default=0)
    return [printable(f"{label.ljust(width)}  {fact}") for label, fact in facts]

"""Places findings and spikes on the steps of one start."""

import re
from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, training_loaders
from ranktrace_analyzer.derived.losses.totals import loss_totals
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.timeline import Start
from ranktrace_analyzer.reading.run import Run

# A finding that a bundle carries has its witness's step nowhere else.
_WITNESS_STEP = re.compile(r", step (\d{1,18})$")


def name_epoch(run: Run, epoch: Epoch) -> str:
    return f"{epoch.loader.name}, {epoch.label}" if len(training_loaders(run)) > 1 else epoch.label


def place_of_finding(run: Run, start: Start, finding: Finding) -> tuple[int, str] | None:
    """A step, and the words for it. None for a finding on an evaluation, or on the training as a whole."""
    if found := _WITNESS_STEP.search(finding.where):
        step = int(found[1])
        return (step, f"step {step}") if start.first <= step <= start.last else None
    if finding.rule == "crash":
        return start.last, "end"
    epochs = (epoch for loader in training_loaders(run) for epoch in loader.epochs)
    label = next((name_epoch(run, epoch) for epoch in epochs if epoch.where == finding.where), None)
    return next(((span.first, span.label) for span in start.epochs if span.label == label), None)


def spikes_of(run: Run, most: int) -> Iterator[tuple[float, int]]:
    """How far the loss jumped, and in which step, for the highest jumps."""
    for loader in training_loaders(run):
        jumps = loss_totals(run, loader).spikes.group_by("step").agg(jump=(pl.col("level") - pl.col("usual")).max())
        yield from jumps.select("jump", "step").top_k(most, by=["jump", "step"]).iter_rows()

"""What `non-finite` says of the rows that a CTC loss could not align with their targets."""

import polars as pl

from ranktrace.format.events import Unaligned
from ranktrace_analyzer.derived.loaders.epochs import Loader, events_of
from ranktrace_analyzer.derived.loaders.steps import BATCH
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.losses.naming import doubts_about, name_deliveries, place_of_batch, samples_at

MANY_UNALIGNED = 0.05  # of the samples; `zero_infinity` is the accepted way to pass over a few bad ones
LENGTHEN = "filter out samples with too few frames after subsampling, or subsample less, or use larger tokens"


def _deliveries(run: Run, loader: Loader, events: list[Unaligned]) -> pl.DataFrame:
    places = [(each.rank, each.pass_id, each.batch, row) for each in events for row, _, _ in each.short]
    return samples_at(run, loader, places)


def _shortage(event: Unaligned) -> str:
    row, frames, needed = event.short[0]
    return f"CTC was given {count_of(frames, 'frame')} in row {row}, whose target needs {needed:,}"


def unaligned_among(run: Run, loader: Loader, losses: pl.DataFrame) -> tuple[pl.DataFrame, str] | None:
    """The deliveries that made these losses infinite, and why."""
    batches = set(losses.select(BATCH).rows())
    events = [each for each in events_of(run, loader, Unaligned) if (each.rank, each.pass_id, each.batch) in batches]
    if not events:
        return None
    short = _deliveries(run, loader, events)
    whose = f", in {name_deliveries(short)}" if len(short) and short["sample"].min() != -1 else ""
    return short, f"the input is too short for its target{whose}: {_shortage(events[0])}"


def silently_unaligned(run: Run, loader: Loader) -> Finding | None:
    """For a loader whose losses are all finite."""
    events = events_of(run, loader, Unaligned)
    rows = {(each.rank, each.pass_id, each.batch, row) for each in events for row, _, _ in each.short}
    # A dataset that makes whole batches delivers fewer items than the loss has rows.
    delivered = sum(each.samples for epoch in loader.epochs for each in epoch.passes.values())
    usual = sum(each.rows for each in events) / len(events) if events else 0
    if len(rows) <= MANY_UNALIGNED * max(delivered, usual * loader.batches):
        return None
    short = _deliveries(run, loader, events)
    return Finding(
        f"the CTC loss is infinite for {count_of(len(rows), 'row')}, which it leaves out: their inputs are too short",
        "warning",
        ranks=[each.rank for each in events],
        dataset=loader.name,
        samples=short["sample"],
        where=place_of_batch(run, vars(events[0])),
        notes=[_shortage(events[0]), *doubts_about(run, short)],
        help=LENGTHEN,
    )

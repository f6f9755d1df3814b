"""The timeline of a run and of those that it resumed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.samples.history import lineage_of, resumed_from
from ranktrace_analyzer.derived.samples.resumes import checkpoints
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.timeline import EpochSpan, Mark, Start, StepDetail, Timeline
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.showing.amounts import amount_noun
from ranktrace_analyzer.showing.pictures import rank_groups
from ranktrace_analyzer.showing.timeline.details import details_of
from ranktrace_analyzer.showing.timeline.grid import MOST_ROWS, Grid, lane_of, lay_out
from ranktrace_analyzer.showing.timeline.lanes import BatchCells, batch_cells, extent_of, loss_cells
from ranktrace_analyzer.showing.timeline.marks import name_epoch, place_of_finding, spikes_of

LOSS, NORM, WAIT = "loss", "gradient norm", "data wait, in seconds"

MOST_STARTS = 100
MOST_FINDINGS, MOST_SPIKES = 24, 16  # that are marked
KEPT_STEPS = 64  # those that are marked, and then a spread


class _Part(NamedTuple):
    run: Run
    start: Start
    grid: Grid


def _starts(attempts: Sequence[Run]) -> dict[Run, Start]:
    """Those that trained, oldest first."""
    is_whole = attempts[0].window is None
    runs = {run for attempt in attempts for run in (lineage_of(attempt) if is_whole else [attempt])}
    starts = {}
    for run in sorted(runs, key=lambda each: each.started):
        if extent := extent_of(run):
            starts[run] = Start(*extent, attempts.index(run) + 1 if run in attempts else None)
        checkpoint = resumed_from(run) if is_whole else None
        if checkpoint and checkpoint.run in starts and checkpoint.step <= starts[checkpoint.run].last:
            starts[checkpoint.run].given_up_from = checkpoint.step
    return starts


def _epochs(run: Run, loader: Loader, cells: list[BatchCells]) -> Iterator[EpochSpan]:
    spans = pl.concat(each.epochs for each in cells).group_by("epoch").agg(pl.min("first"), pl.max("last"))
    for number, first, last in spans.sort("epoch").iter_rows():
        yield EpochSpan(name_epoch(run, loader.epochs[number - 1]), first, last)


def _by_column(epochs: list[EpochSpan], grid: Grid) -> list[EpochSpan]:
    """Those that begin in one column are joined."""
    joined = []
    for _, group in itertools.groupby(
        sorted(epochs, key=lambda span: span.first), lambda span: grid.column_of(span.first)
    ):
        first, *others = group
        if others:
            first = EpochSpan(f"{first.label} to {others[-1].label}", first.first, others[-1].last)
        joined.append(first)
    return joined


def _checkpoints(run: Run, grid: Grid) -> list[int]:
    steps = (each.step for each in checkpoints(run) if grid.first <= each.step <= grid.last + 1)
    return list({grid.column_of(step): step for step in steps}.values())


def _finding_marks(parts: list[_Part], findings: Sequence[Finding]) -> Iterator[Mark]:
    numbers = {part.start.attempt: number for number, part in enumerate(parts)}
    for number, finding in enumerate(findings, 1):
        at = numbers.get(finding.attempt)
        if at is not None and (place := place_of_finding(parts[at].run, parts[at].start, finding)):
            yield Mark(at, *place, finding.rule, finding.severity, number)


def _spike_marks(parts: list[_Part], marks: list[Mark]) -> list[Mark]:
    """The highest first, without those that are marked as a finding."""
    jumps = [(jump, at, step) for at, part in enumerate(parts) for jump, step in spikes_of(part.run, MOST_SPIKES)]
    told = {(mark.start, mark.step) for mark in marks if mark.name == "loss-spike"}
    spikes = dict.fromkeys((at, step) for _, at, step in sorted(jumps, reverse=True) if (at, step) not in told)
    return [Mark(at, step, f"step {step}", "spike", "note") for at, step in list(spikes)[:MOST_SPIKES]]


def _read_cells(parts: list[_Part], with_losses: bool) -> dict[str, list[pl.DataFrame]]:
    """By the title of their lane. The same reading gives each start its epochs."""
    cells: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for run, start, grid in parts:
        for loader in training_loaders(run):
            batches = list(batch_cells(run, loader, grid))
            start.epochs += _epochs(run, loader, batches)
            cells[amount_noun(run, loader)] += [each.amounts for each in batches]
            cells[WAIT] += [each.waits for each in batches]
            for losses, norms in loss_cells(run, loader, grid) if with_losses else ():
                cells[LOSS].append(losses)
                cells[NORM].append(norms)
    return cells


def spread(starts: Sequence[Start]) -> Iterator[tuple[int, int]]:
    """The number of a start and a step: both ends, then the middle, and so on. So any first few are a spread."""
    sizes = [start.last - start.first + 1 for start in starts]
    last = sum(sizes) - 1
    parts = (2**power for power in range(KEPT_STEPS.bit_length() + 1))
    for place in dict.fromkeys(last * number // whole for whole in parts for number in range(whole + 1)):
        at = 0
        while place >= sizes[at]:
            place -= sizes[at]
            at += 1
        yield at, starts[at].first + place


def _details(parts: list[_Part], marks: list[Mark], findings: Sequence[Finding], with_losses: bool) -> list[StepDetail]:
    wanted = [*((mark.start, mark.step) for mark in marks), *spread([part.start for part in parts])]
    kept = list(dict.fromkeys(wanted))[:KEPT_STEPS]
    details: list[StepDetail] = []
    for number, (run, start, _) in enumerate(parts):
        own = [finding for finding in findings if finding.attempt == start.attempt]
        details += details_of(run, number, [step for at, step in kept if at == number], own, with_losses)
    return sorted(details, key=lambda detail: kept.index((detail.start, detail.step)))


def timeline(attempts: Sequence[Run], findings: Sequence[Finding], with_losses: bool) -> Timeline | None:
    """None for fewer than two steps, and for an excerpt. A redacted view has its losses: `with_losses` shows them."""
    every = {} if attempts[0].is_excerpt else _starts(attempts)
    runs, starts = list(every)[-MOST_STARTS:], list(every.values())[-MOST_STARTS:]
    if sum(start.last - start.first + 1 for start in starts) < 2:
        return None
    ranks = max(run.ranks[-1] for run in runs) + 1
    parts = list(map(_Part, runs, starts, lay_out(starts, ranks)))
    rows, columns = rank_groups(ranks, MOST_ROWS), parts[-1].grid.end

    cells, noun = _read_cells(parts, with_losses), amount_noun(runs[-1], training_loaders(runs[-1])[0])
    *lanes, waits = (lane_of(title, cells[title], len(rows), columns) for title in (LOSS, NORM, noun, WAIT))
    marks = list(itertools.islice(_finding_marks(parts, findings), MOST_FINDINGS))
    if with_losses:
        marks += _spike_marks(parts, marks)
    for run, start, grid in parts:
        start.column, start.checkpoints = grid.column, _checkpoints(run, grid)
        start.epochs = _by_column(start.epochs, grid)
    return Timeline(
        starts,
        earlier_starts=len(every) - len(starts),
        width=parts[0].grid.width,
        columns=columns,
        rows=rows,
        lanes=list(filter(None, lanes)),
        waits=waits,
        marks=marks,
        details=_details(parts, marks, findings, with_losses),
    )

"""The run at a glance, in bins, so that a page has one size whatever the run's."""

import numpy as np
import polars as pl

from ranktrace.format.events import Model
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.steps import BATCH, batches_of, steps_taken
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.summary import token_summary
from ranktrace_analyzer.findings.evidence import Coverage
from ranktrace_analyzer.findings.pictures import Heat, Lengths, Overview, Pictures, shade
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run

MOST_LOADERS = 4
_ROWS, _COLUMNS, _LENGTH_BINS = 16, 80, 32


def run_facts(run: Run) -> dict[str, str]:
    facts = {"ranks": f"{len(run.ranks):,} of {run.world:,}" if run.missing_ranks else f"{run.world:,}"}
    if not run.is_excerpt:
        if steps := steps_taken(run):
            facts["steps"] = f"{steps:,}"
        samples = run.table("batches", "samples")["samples"].cast(pl.Int64)
        facts |= {"batches": f"{len(samples):,}", "samples delivered": f"{samples.sum():,}"}
    if models := run.processes[run.ranks[0]].all(Model):
        facts["model"] = models[0].kind
    return facts


def _about(loader: Loader) -> list[str]:
    info = loader.first.info
    size = "a stream" if info.length is None else count_of(info.length, "sample")
    samplers = " > ".join(layer.kind for layer in info.chain)
    epochs = count_of(len(loader.epochs), "epoch" if loader.phase == "train" else "pass")
    return list(filter(None, [loader.site, size, samplers, epochs]))


def _span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}-{last:,}"


def _bins(first: int, last: int, most: int) -> tuple[int, list[str]]:
    """The width of a bin, and the name of each."""
    width = -(-(last - first + 1) // most)
    return width, [_span(start, min(start + width - 1, last)) for start in range(first, last + 1, width)]


def _amounts(batches: pl.DataFrame, scan: Scan | None) -> tuple[str, pl.DataFrame]:
    """What to count, and the batches with their `amount` of it."""
    if scan is None:
        return "samples", batches.with_columns(amount=pl.col("samples").cast(pl.Int64))
    noun, column = ("target tokens", "targets") if scan.counts.labelled_rows else ("tokens", "length")
    parts = [part.group_by(BATCH).agg(amount=pl.col(column).clip(0).cast(pl.Int64).sum()) for part in scan.parts]
    sums = pl.concat(parts).group_by(BATCH).sum()
    if column == "targets" and scan.loader.phase == "train":
        noun = "trained tokens"
    return noun, batches.join(sums, BATCH)


def _heat(run: Run, loader: Loader, scan: Scan | None) -> Heat | None:
    noun, batches = _amounts(batches_of(run, loader), scan)
    axis, title = "step", f"{noun}, by rank and step"
    if loader.phase != "train" or batches["step"].min() in (NO_STEP, batches["step"].max()):
        epoch = next((epoch for epoch in reversed(loader.epochs) if epoch.finished), loader.epochs[-1])
        axis, title = "batch", f"{noun}, by rank and batch, {epoch.label}"
        batches = batches.filter(epoch=epoch.number)
    if not len(batches):
        return None
    first, last = batches.select(pl.col(axis).min(), last=pl.col(axis).max()).row(0)
    (height, rows), (width, columns) = _bins(0, run.ranks[-1], _ROWS), _bins(first, last, _COLUMNS)
    amount = pl.col("amount")
    cells = (
        batches.group_by("rank", axis)
        .agg(amount.sum(), empty=(amount == 0).sum())
        .group_by(row=pl.col("rank") // height, column=(pl.col(axis) - first) // width)
        .agg(amount.mean(), pl.col("empty").sum())
        .sort("row", "column")
    )
    shaded = amount.filter(pl.col("empty") == 0)
    least, most = cells.select(shaded.min(), most=shaded.max()).fill_null(0).row(0)
    rows = [f"{'ranks' if '-' in name else 'rank'} {name}" for name in rows]
    # An average would hide one empty batch among thousands.
    drawn = [
        (row, column, 0 if empty else shade(mean, most), f"{rows[row]}, {axis} {columns[column]}: {mean:,.0f}")
        for row, column, mean, empty in cells.iter_rows()
    ]
    if height * width > 1:
        title += " (each cell is a mean)"
    return Heat(title, rows, columns, drawn, least, most, "a batch with none", axis)


def _coverage(run: Run, epochs: list[Epoch]) -> Coverage | None:
    """Of the finished epoch that strays most from once each. An epoch that was cut off has missed nothing yet."""
    tallies = (tally_of(run, epoch) for epoch in epochs if epoch.finished)
    pictures = [tally.coverage for tally in tallies if tally and tally.coverage]
    return max(pictures, key=lambda each: sum(each.never) + sum(each.more), default=None)


def _lengths(scan: Scan) -> Lengths | None:
    lengths = scan.rows["length"].to_numpy()
    if not len(lengths) or (longest := int(lengths.max())) < 1:
        return None
    edges = np.linspace(0, longest, min(_LENGTH_BINS, longest) + 1).astype(np.int64) + 1
    edges[0] = 0
    counts = np.histogram(lengths, edges)[0]
    noun = "row" if scan.labelling.convention == "seq2seq" else scan.noun  # a sample is an input and a target
    return Lengths(noun, list(zip(edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts.tolist())))


def overview(run: Run) -> Overview:
    """With pictures of the first loaders, training first. An excerpt would give false ones."""
    chosen = [] if run.is_excerpt else sorted(used_loaders(run), key=lambda loader: loader.phase != "train")
    found = []
    for loader in chosen[:MOST_LOADERS]:
        scan = scan_of(run, loader)
        heat, coverage = _heat(run, loader, scan), _coverage(run, loader.epochs)
        tokens, lengths = (token_summary(run, loader), _lengths(scan)) if scan else (None, None)
        found.append(Pictures(loader.name, loader.phase == "train", _about(loader), heat, coverage, tokens, lengths))
    versions = [f"{name} {version}" for name, version in run.info.versions.items()]
    return Overview(run_facts(run), versions, found, len(chosen) - len(found), run.is_excerpt)

"""The run at a glance, in bins, so that a page has one size whatever the run's."""

import numpy as np
import polars as pl

from ranktrace.format.events import Model
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.loaders.steps import map_batches, steps_taken
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.summary import token_summary
from ranktrace_analyzer.findings.evidence import Coverage
from ranktrace_analyzer.findings.pictures import Heat, Lengths, Overview, Pictures, shade
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.showing.amounts import amount_noun, map_amounts
from ranktrace_analyzer.showing.funnel import funnel
from ranktrace_analyzer.showing.supply import source_shares

MOST_LOADERS = 4
_ROWS, _COLUMNS, _LENGTH_BINS = 16, 80, 32


def run_facts(run: Run) -> dict[str, str]:
    facts = {"ranks": f"{len(run.ranks):,} of {run.world:,}" if run.missing_ranks else f"{run.world:,}"}
    if not run.is_excerpt:
        if steps := steps_taken(run):
            facts["steps"] = f"{steps:,}"
        facts["batches"] = f"{sum(each.batches for each in passes(run).values()):,}"
        facts["samples delivered"] = f"{sum(each.samples for each in passes(run).values()):,}"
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


def rank_groups(ranks: int, most: int) -> list[str]:
    return [f"{'ranks' if '-' in name else 'rank'} {name}" for name in _bins(0, ranks - 1, most)[1]]


def _range_of(run: Run, loader: Loader, axis: str, is_drawn: pl.Expr) -> tuple[int, int] | None:
    ends = pl.col(axis).min().append(pl.col(axis).max())
    found = pl.concat(map_batches(run, loader, lambda batches: batches.filter(is_drawn).select(ends)))[axis]
    return (min(known), max(known)) if (known := found.drop_nulls().to_list()) else None


def _heat(run: Run, loader: Loader) -> Heat | None:
    noun, amount, is_drawn = amount_noun(run, loader), pl.col("amount"), pl.lit(True)
    axis, title = "step", f"{noun}, by rank and step"
    ends = _range_of(run, loader, axis, is_drawn) if loader.phase == "train" else None
    if ends is None or ends[0] in (NO_STEP, ends[1]):
        epoch = next((epoch for epoch in reversed(loader.epochs) if epoch.finished), loader.epochs[-1])
        axis, title, is_drawn = "batch", f"{noun}, by rank and batch, {epoch.label}", pl.col("epoch") == epoch.number
        ends = _range_of(run, loader, axis, is_drawn)
    if ends is None:
        return None
    first, height, rows = ends[0], _bins(0, run.ranks[-1], _ROWS)[0], rank_groups(run.ranks[-1] + 1, _ROWS)
    width, columns = _bins(*ends, _COLUMNS)

    def sums(batches: pl.DataFrame) -> pl.DataFrame:
        return (
            batches.filter(is_drawn, amount.is_not_null())
            .group_by("rank", axis)
            .agg(amount.sum(), empty=(amount == 0).sum())
            .group_by(row=pl.col("rank") // height, column=(pl.col(axis) - first) // width)
            .agg(pl.col("amount", "empty").sum(), pl.len())
        )

    cells = pl.concat(map_amounts(run, loader, sums)).group_by("row", "column").sum().sort("row", "column")
    cells = cells.select("row", "column", amount / pl.col("len"), "empty")
    shaded = amount.filter(pl.col("empty") == 0)
    least, most = cells.select(shaded.min(), most=shaded.max()).fill_null(0).row(0)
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
    lengths, rows = scan.kept.collect(lambda own: own["length"].value_counts(), "length").to_numpy().T
    if (longest := int(lengths.max(initial=0))) < 1:
        return None
    edges = np.linspace(0, longest, min(_LENGTH_BINS, longest) + 1).astype(np.int64) + 1
    edges[0] = 0
    counts = np.histogram(lengths, edges, weights=rows)[0]
    noun = "row" if scan.labelling.convention == "seq2seq" else scan.noun  # a sample is an input and a target
    return Lengths(noun, list(zip(edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts.tolist())))


def _pictures(run: Run, loader: Loader, with_losses: bool) -> Pictures:
    scan, sources = scan_of(run, loader), source_shares(run, loader)
    return Pictures(
        loader.name,
        trains=loader.phase == "train",
        about=_about(loader),
        heat=_heat(run, loader),
        coverage=_coverage(run, loader.epochs),
        tokens=token_summary(run, loader),
        lengths=_lengths(scan) if scan else None,
        funnel=funnel(run, loader),
        # As in a bundle, the weights that the job stated go with its losses.
        sources=[source if with_losses else source._replace(stated=None) for source in sources],
    )


def overview(run: Run, with_losses: bool = False) -> Overview:
    """With pictures of the first loaders, training first. An excerpt would give false ones."""
    chosen = [] if run.is_excerpt else sorted(used_loaders(run), key=lambda loader: loader.phase != "train")
    found = [_pictures(run, loader, with_losses) for loader in chosen[:MOST_LOADERS]]
    versions = [f"{name} {version}" for name, version in run.info.versions.items()]
    return Overview(run_facts(run), versions, found, len(chosen) - len(found), run.is_excerpt, with_losses)

"""Where a loader's samples came from, and how long ranks waited for them."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import BATCH
from ranktrace_analyzer.derived.loaders.waits import waits_of
from ranktrace_analyzer.derived.samples.sources import Sources, draws_by_source, sources_of
from ranktrace_analyzer.derived.tokens.row_samples import sample_finder
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.findings.pictures import SourceShare
from ranktrace_analyzer.findings.wording import percent
from ranktrace_analyzer.reading.run import Run

Facts = Iterator[tuple[str, str]]
_SHOWN_SOURCES, _SHOWN_RANKS = 12, 8


def _tokens(run: Run, loader: Loader, sources: Sources) -> np.ndarray | None:
    if (scan := scan_of(run, loader)) is None:
        return None
    finder = sample_finder(run, loader)

    def totals(rows: pl.DataFrame) -> np.ndarray | None:
        rows = finder.add_to(rows, "part", "sample")
        return None if rows["sample"].has_nulls() else sources.totals(rows, rows["length"].to_numpy())

    parts = scan.kept.map(totals, *BATCH, "slot", "length")
    known = [part for part in parts if part is not None]
    return np.sum(known, 0) if len(known) == len(parts) else None


def source_shares(run: Run, loader: Loader) -> Iterator[SourceShare]:
    """Of those that gave the most."""
    first = loader.first.info
    sources = sources_of(run, loader.epochs[0])
    # A dataset that is made afresh for each epoch may have other sources each time.
    shapes = {(len(epoch.first.info.roots), *epoch.first.info.sizes) for epoch in loader.epochs}
    if sources is None or shapes != {(len(first.roots), *first.sizes)}:
        return
    samples = np.sum([draws_by_source(run, epoch, sources) for epoch in loader.epochs], 0)
    tokens = _tokens(run, loader, sources)
    for number in sorted(np.argsort(-samples, kind="stable")[:_SHOWN_SOURCES]):
        yield SourceShare(
            sources.names[number],
            deliveries=samples[number] / max(samples.sum(), 1),
            tokens=None if tokens is None else tokens[number] / max(tokens.sum(), 1),
            stated=None if sources.stated is None else sources.stated[number],
        )


def source_facts(run: Run, loader: Loader) -> Facts:
    for source in source_shares(run, loader):
        shares = [f"{percent(source.deliveries, 1)} of deliveries"]
        if source.tokens is not None:
            shares.append(f"{percent(source.tokens, 1)} of tokens")
        if source.stated is not None:
            shares.append(f"stated weight {percent(source.stated, 1)}")
        yield source.name, ", ".join(shares)


def wait_facts(run: Run, loader: Loader) -> Facts:
    waits = waits_of(run, loader)
    shown = [
        f"rank {rank} {waited:,.1f} s ({percent(waited, span)})"
        for rank, waited, span, _ in waits.head(_SHOWN_RANKS).rows()
    ]
    if len(waits) > _SHOWN_RANKS:
        shown.append(f"{len(waits) - _SHOWN_RANKS:,} more for less")
    if shown:
        yield "waited for data", ", ".join(shown)

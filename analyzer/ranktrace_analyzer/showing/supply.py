"""Where a loader's samples came from, and how long ranks waited for them."""

from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.waits import waits_of
from ranktrace_analyzer.derived.samples.sources import Sources, draws_of, sources_of
from ranktrace_analyzer.derived.tokens.row_samples import with_samples
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.findings.wording import percent
from ranktrace_analyzer.reading.run import Run

Facts = Iterator[tuple[str, str]]
_SHOWN_SOURCES, _SHOWN_RANKS = 12, 8


def _tokens(run: Run, loader: Loader, sources: Sources) -> np.ndarray | None:
    if (scan := scan_of(run, loader)) is None:
        return None
    rows = with_samples(run, loader, scan.rows, "part", "sample")
    return None if rows["sample"].has_nulls() else sources.totals(rows, rows["length"].to_numpy())


def source_facts(run: Run, loader: Loader) -> Facts:
    first = loader.first.info
    sources = sources_of(run, loader.epochs[0])
    # A dataset that is made afresh for each epoch may have other sources each time.
    shapes = {(len(epoch.first.info.roots), *epoch.first.info.sizes) for epoch in loader.epochs}
    if sources is None or shapes != {(len(first.roots), *first.sizes)}:
        return
    samples = np.sum([sources.totals(draws_of(run, epoch)) for epoch in loader.epochs], 0)
    tokens = _tokens(run, loader, sources)
    for number in sorted(np.argsort(-samples, kind="stable")[:_SHOWN_SOURCES]):
        shares = [f"{percent(samples[number], samples.sum())} of deliveries"]
        shares += [] if tokens is None else [f"{percent(tokens[number], tokens.sum())} of tokens"]
        shares += [] if sources.stated is None else [f"stated weight {percent(sources.stated[number], 1)}"]
        yield sources.names[number], ", ".join(shares)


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

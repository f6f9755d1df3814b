"""Batches with two texts a sample that a model encodes apart, as an embedding model does a query and its answer."""

import polars as pl

from ranktrace.format.tables import CHOSEN, REJECTED
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.reading.run import Run


def towers_of(run: Run, loader: Loader) -> set[str]:
    """Empty for any other batch. It holds `positive` if the second text is named as the first one's match."""
    streams = (stream for use in structures_of(run, loader) for stream in use.structure.streams)
    return {stream.tower for stream in streams if stream.tower}


def place_of_pair(scan: Scan) -> list[str]:
    """Where slots are unknown, the sides are two fields whose rows match."""
    return [*KEY[:3], "row" if scan.counts.unplaced_rows else "slot"]


def pairs_in(scan: Scan) -> pl.DataFrame:
    """The rows of the first side, with the `digest_right` and `targets_right` of the second."""
    first, second = (scan.kept.filter(side=side) for side in (CHOSEN, REJECTED))
    place = place_of_pair(scan)
    return first.join(second.select(*place, "digest", "targets"), place, maintain_order="left")

"""The samples table as it was recorded. It is read once, and kept by pass."""

import polars as pl

from ranktrace_analyzer.derived.loaders.by_pass import Spans, store_by_pass
from ranktrace_analyzer.parallel.pieces import Piece, Pieces
from ranktrace_analyzer.parallel.scratch import Block
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables


@derived
def sample_spans(run: Run) -> Spans:
    return store_by_pass(run, "samples")


@derived
def no_samples(run: Run) -> pl.DataFrame:
    """The table's columns, with no row."""
    return Tables({}).read("samples")


def joined(run: Run, spans: Spans) -> Pieces:
    pieces = [span.piece for own in spans.values() for span in own]
    return Pieces.of(run.workers, pieces or [Piece.whole(Block(no_samples(run)))])


@derived
def all_samples(run: Run) -> Pieces:
    return joined(run, sample_spans(run))

"""How much each batch of a loader held: its trained tokens, or else its tokens, or else its samples."""

from collections import defaultdict
from collections.abc import Callable

import polars as pl

from ranktrace_analyzer.derived.loaders.by_pass import spans_of
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import BATCH, map_batches
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.parallel.pieces import Piece, read_pieces
from ranktrace_analyzer.reading.run import Run, derived


def amount_noun(run: Run, loader: Loader) -> str:
    if (scan := scan_of(run, loader)) is None:
        return "samples"
    if not scan.counts.labelled_rows:
        return "tokens"
    return "trained tokens" if loader.phase == "train" else "target tokens"


@derived
def _sums_by_rank(run: Run, scan: Scan) -> dict[int, list[Piece]]:
    """A batch that lies across two groups of the scan's rows has two sums."""
    column, scratch = "targets" if scan.counts.labelled_rows else "length", run.workers.scratch
    amount = pl.col(column).clip(0).cast(pl.Int64).sum()
    found: dict[int, list[Piece]] = defaultdict(list)
    for part in scan.kept.map(lambda rows: spans_of(rows.group_by(BATCH).agg(amount=amount), scratch), *BATCH, column):
        for (rank, _), spans in part.items():
            found[rank] += [span.piece for span in spans]
    return dict(found)


def map_amounts[Result](
    run: Run, loader: Loader, function: Callable[[pl.DataFrame], Result], *columns: str
) -> list[Result]:
    """As `map_batches`, with each one's `amount`. It is null for a batch whose tokens were not recorded."""
    scan = scan_of(run, loader)
    sums = None if scan is None else _sums_by_rank(run, scan)

    def with_amounts(batches: pl.DataFrame) -> Result:
        if sums is None:
            return function(batches.with_columns(amount=pl.col("samples").cast(pl.Int64)))
        pieces = [piece for rank in batches["rank"].unique().sort() for piece in sums.get(rank, ())]
        if not pieces:
            return function(batches.with_columns(amount=pl.lit(None, pl.Int64)))
        return function(batches.join(read_pieces(pieces, ()).group_by(BATCH).sum(), BATCH, "left"))

    return map_batches(run, loader, with_amounts, *columns)

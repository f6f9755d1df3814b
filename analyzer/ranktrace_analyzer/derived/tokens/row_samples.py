"""Which sample each row of tokens was."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.by_pass import Spans, looked_up
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.steps import PASS, members_of
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, delivery_spans
from ranktrace_analyzer.derived.samples.repeats import distinct_and_repeated, keys_by_partition
from ranktrace_analyzer.derived.samples.stored import joined, no_samples
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.reading.run import Run, derived

_FEW = 16  # one sample in so many


class Census(NamedTuple):
    samples: int  # distinct ones; 0 in a stream
    repeated: np.ndarray | None  # the identities that were delivered more than once, if they are few


class SampleFinder(NamedTuple):
    """All that a worker needs to find the samples of a loader's rows."""

    spans: Spans
    members: pl.DataFrame
    nothing: pl.DataFrame

    def add_to(self, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
        """With `epoch` and these columns of the samples table; null where unknown."""
        found = looked_up(self.spans, rows, ("batch", "slot"), self.nothing.select(columns))
        epochs = rows.select(PASS).join(self.members, PASS, "left", maintain_order="left")["epoch"]
        return rows.with_columns(epochs).hstack(found)


@derived
def sample_finder(run: Run, loader: Loader) -> SampleFinder:
    spans = {key: own for epoch in loader.epochs for key, own in delivery_spans(run, epoch).items()}
    return SampleFinder(spans, members_of(loader), no_samples(run))


def _census_of(identities: pl.DataFrame) -> Census:
    distinct, again = distinct_and_repeated(identities["key"].to_numpy())
    return Census(len(distinct), again if _FEW * len(again) <= len(distinct) else None)


@derived
def census(run: Run, loader: Loader) -> Census:
    rows = joined(run, sample_finder(run, loader).spans)
    if not len(rows) or rows.least(ROOT_INDEX) < 0:
        return Census(0, np.zeros(0, np.int64))
    counts, repeated = zip(*keys_by_partition(rows, ROOT_INDEX).map(_census_of))
    are_few = all(own is not None for own in repeated) and sum(map(len, repeated)) <= sizes.PIECE_ROWS
    return Census(sum(counts), np.concatenate(repeated) if are_few else None)


def with_samples(run: Run, loader: Loader, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Rows of a scan, epoch by epoch, with `epoch` and these columns of the samples table; null where unknown."""
    finder = sample_finder(run, loader)
    parts = [finder.add_to(part, *columns) for part in (rows.iter_slices(sizes.PIECE_ROWS) if len(rows) else [rows])]
    found = pl.concat(parts, rechunk=False)
    return found if found["epoch"].is_sorted() else found.sort("epoch", maintain_order=True)

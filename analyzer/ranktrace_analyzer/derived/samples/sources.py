"""The sources that a loader's dataset was made of: the parts of a concatenation, an interleaving or a blend."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace.format.events import Mixture
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.samples.deliveries import delivered
from ranktrace_analyzer.reading.run import Run, derived


@dataclass(frozen=True)
class Sources:
    names: list[str]
    ends: list[int]  # of each in the one root that holds them all; empty if each is a root
    stated: np.ndarray | None  # shares that add up to 1

    def totals(self, frame: pl.DataFrame, weights: np.ndarray | None = None) -> np.ndarray:
        """By source, of rows with a `part` and a `sample`."""
        source = (
            np.searchsorted(self.ends, frame["sample"].to_numpy(), "right") if self.ends else frame["part"].to_numpy()
        )
        return np.bincount(source.clip(0, len(self.names) - 1), weights, len(self.names))


@derived
def _mixtures(run: Run) -> dict[tuple[int, int], Mixture]:
    return {(event.rank, event.pass_id): event for event in run.all(Mixture)}


def sources_of(run: Run, epoch: Epoch) -> Sources | None:
    """None where there is only one, or a delivery does not show which it came from."""
    info, mixture = epoch.first.info, _mixtures(run).get((epoch.first.rank, epoch.first.id))
    sizes, weights = info.sizes, np.array(mixture.weights if mixture else [], float)
    count = len(sizes or info.roots)
    if count < 2 or info.stream or info.roots[0].wraps:
        return None
    names = [f"source {number + 1}" + ("" if sizes else f" ({info.roots[number].kind})") for number in range(count)]
    is_stated = len(weights) == count and 0 < weights.sum() < np.inf and weights.min() >= 0
    return Sources(names, np.cumsum(sizes).tolist(), weights / weights.sum() if is_stated else None)


def draws_by_source(run: Run, epoch: Epoch, sources: Sources) -> np.ndarray:
    """How many deliveries each source gave, of those with an index, on one rank of each replica."""
    rows = delivered(run, epoch, one_rank_a_replica(run, epoch))
    return np.sum(rows.map(lambda frame: sources.totals(_with_index(frame)), "part", "sample"), 0)


def _with_index(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.col("sample") >= 0)

"""What one loader delivered, as a few compact arrays. Two large runs must fit in memory together."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.samples.deliveries import PART_SHIFT
from ranktrace_analyzer.reading.run import Run


@dataclass(eq=False)
class Feed:
    """One rank of each replica. Batches are sorted by epoch, rank and number, and deliveries follow their batches."""

    run: Run
    name: str
    trains: bool
    replicas: int
    finished: list[bool]  # by epoch
    batches: pl.DataFrame  # as `batches_of` gives them, with fingerprints of all their rows
    owner: np.ndarray  # for each delivery, its row of `batches`
    slot: np.ndarray
    ids: np.ndarray | None  # None in a stream, and where each rank indexes a dataset of its own
    content: np.ndarray  # 0 if unknown
    prints: dict[str, np.ndarray]  # by aspect; 0 for a sample that has no token row of its own
    has_loose_rows: bool = False  # some token rows belong to no one sample, as in packs that a collator made

    @property
    def samples(self) -> np.ndarray | None:
        """Each delivery's index in its root dataset."""
        if self.ids is None or self.ids.max(initial=0) < 2**PART_SHIFT:
            return self.ids
        return self.ids & 2**PART_SHIFT - 1

    def keeping(self, chosen: np.ndarray) -> Feed:
        """Only these deliveries."""
        if chosen.all():
            return self
        arrays = {name: getattr(self, name) for name in ("owner", "slot", "ids", "content")}
        kept = {name: array[chosen] for name, array in arrays.items() if array is not None}
        return dataclasses.replace(self, **kept, prints={name: own[chosen] for name, own in self.prints.items()})

    def within(self, condition: pl.Expr) -> Feed:
        """Only the batches that meet a condition."""
        chosen = self.batches.select(condition).to_series().to_numpy()
        if chosen.all():
            return self
        kept = self.keeping(chosen[self.owner])
        renumbered = (np.cumsum(chosen, dtype=np.int32) - 1)[kept.owner]
        return dataclasses.replace(kept, batches=self.batches.filter(chosen), owner=renumbered)

"""Some of a trace's deliveries: those whose text a bundle keeps, or those that stay when it is cut to size."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace_analyzer.derived.loaders.epochs import loaders
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.reading.run import Run


@dataclass
class Selection:
    everything: bool = False
    places: dict[tuple[Run, int], pl.DataFrame] = field(default_factory=dict)  # a rank's pass_id, batch and slot
    samples: int = 0

    @property
    def has_any(self) -> bool:
        return self.everything or bool(self.places)

    def covers(self, run: Run, rank: int, chunk: pa.Table, keys: Sequence[str]) -> np.ndarray:
        if self.everything or (run, rank) not in self.places:
            return np.full(len(chunk), self.everything)
        chosen = self.places[run, rank].select(keys).unique().with_columns(chosen=True)
        joined = pl.DataFrame(chunk.select(list(keys))).join(chosen, keys, "left", maintain_order="left")
        return joined["chosen"].fill_null(False).to_numpy()


def samples_in_findings(runs: Sequence[Run], findings: Sequence[Finding], most: int, epochs: int | None) -> Selection:
    """Where the first `most` samples of each finding were delivered, in a loader's first `epochs`."""
    selection = Selection()
    for attempt, run in enumerate(runs, 1):
        frames = []
        for loader in loaders(run):
            own = (each for each in findings if (each.attempt, each.dataset) == (attempt, loader.name))
            # Rows that were removed have the indices of an earlier dataset, which name other samples here.
            own = (each for each in own if each.root is None)
            wanted = sorted({sample for finding in own for sample in finding.samples[:most]})
            selection.samples += len(wanted)
            for epoch in loader.epochs[:epochs] if wanted else ():
                frames.append(
                    deliveries(run, epoch, "pass_id", "batch", "slot", "sample").filter(pl.col("sample").is_in(wanted))
                )
        if frames:
            by_rank = pl.concat(frames).partition_by("rank", as_dict=True)
            selection.places |= {(run, rank): own for (rank,), own in by_rank.items()}
    return selection

"""Evidence that the shard rules share."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.wording import name_numbers
from ranktrace_analyzer.reading.run import Run

SHOWN_SAMPLES, SHOWN_RANKS = 12, 4


def sample_names(frame: pl.DataFrame, letters: dict[int, str]) -> list[str]:
    """Indices; or, in a stream, a letter for each content. `letters` keeps those already given out."""
    return [
        str(sample) if sample >= 0 else letters.setdefault(content, _letter(len(letters)))
        for sample, content in frame.select("sample", "content").iter_rows()
    ]


def _letter(number: int) -> str:
    return chr(ord("a") + number % 26) + ("" if number < 26 else str(number // 26))


def first_samples(run: Run, rows: dict[str, tuple[Epoch, int]], from_batch: int = 0) -> Table:
    """For each label, the first samples that a rank got in an epoch."""
    letters: dict[int, str] = {}
    cells = {}
    for label, (epoch, rank) in rows.items():
        own = deliveries(run, epoch, "batch", "sample", "content").filter(pl.col("batch") >= from_batch, rank=rank)
        cells[label] = sample_names(own.head(SHOWN_SAMPLES), letters)
    return Table(cells, caption="(a letter stands for one content)" if letters else "")


def first_samples_by_rank(run: Run, epoch: Epoch, ranks: list[int], from_batch: int = 0) -> Table:
    return first_samples(run, {f"rank {rank}": (epoch, rank) for rank in ranks[:SHOWN_RANKS]}, from_batch)


def also_in(epochs: list[Epoch]) -> list[str]:
    """A note that names the epochs after the first in which a fault shows."""
    noun = "epoch" if epochs[0].phase == "train" else "pass"
    return [f"the same happens in {name_numbers(noun, (each.number for each in epochs[1:]))}"] if epochs[1:] else []

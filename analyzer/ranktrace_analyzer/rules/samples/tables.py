"""Evidence and words that the rules on samples share."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader
from ranktrace_analyzer.derived.samples.deliveries import delivered
from ranktrace_analyzer.derived.samples.identity import Doubt
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Skipped
from ranktrace_analyzer.findings.wording import letter, name_numbers
from ranktrace_analyzer.reading.run import Run

SHOWN_SAMPLES, SHOWN_RANKS = 12, 4


def sample_names(frame: pl.DataFrame, letters: dict[int, str]) -> list[str]:
    """Indices; or, in a stream, a letter for each content. `letters` keeps those already given out."""
    return [
        str(sample) if sample >= 0 else letters.setdefault(content, letter(len(letters)))
        for sample, content in frame.select("sample", "content").iter_rows()
    ]


def first_samples(run: Run, rows: dict[str, tuple[Epoch, int]], from_batch: int = 0) -> Table:
    """For each label, the first samples that a rank got in an epoch."""
    letters: dict[int, str] = {}
    cells = {}

    def first_few(frame: pl.DataFrame) -> pl.DataFrame:
        return frame.filter(pl.col("batch") >= from_batch).head(SHOWN_SAMPLES)

    for label, (epoch, rank) in rows.items():
        own = delivered(run, epoch, [rank]).collect(first_few, "batch", "sample", "content")
        cells[label] = sample_names(own.head(SHOWN_SAMPLES), letters)
    return Table(cells, caption="(a letter stands for one content)" if letters else "")


def first_samples_by_rank(run: Run, epoch: Epoch, ranks: list[int], from_batch: int = 0) -> Table:
    return first_samples(run, {f"rank {rank}": (epoch, rank) for rank in ranks[:SHOWN_RANKS]}, from_batch)


def also_in(epochs: list[Epoch]) -> list[str]:
    """A note that names the epochs after the first in which a fault shows."""
    noun = "epoch" if epochs[0].phase == "train" else "pass"
    return [f"the same happens in {name_numbers(noun, (each.ordinal for each in epochs[1:]))}"] if epochs[1:] else []


def unmatchable(run: Run, loader: Loader, doubt: Doubt) -> Skipped:
    """Why a loader's samples cannot be matched by their contents."""
    reason = f"the contents of {loader.name} samples cannot be read, so they cannot be matched"
    if doubt == "random":
        reason = f"fetching {loader.name} samples draws random numbers, so equal ones may look different"
    remedy = "give this dataset the --id-field too" if run.info.id_field else "name their ids with `record --id-field`"
    return Skipped(reason, loader.name, remedy)


def held_in_other_orders(loader: Loader) -> Skipped:
    return Skipped(f"one {loader.name} index names different samples on different ranks", loader.name)

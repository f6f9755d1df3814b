"""A loader that is started again for every batch, and so never gets past its first."""

import math
from collections.abc import Iterator

import polars as pl

from ranktrace.format.events import Prompts
from ranktrace_analyzer.derived.loaders.epochs import Loader, events_of
from ranktrace_analyzer.derived.loaders.samplers import draws_random_numbers
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, of_passes
from ranktrace_analyzer.derived.samples.restarts import FEWEST_STARTS, only_begins
from ranktrace_analyzer.derived.samples.spread import NOT_CHANCE
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.samples.tables import first_samples


def _advice(loader: Loader) -> str:
    advice = "make the iterator once and call `next` on that, starting it again only when it runs out"
    if loader.first.setting("epoch") is None:
        return advice
    return f"{advice}; call `sampler.set_epoch` each time that it does"


def stuck_on_first_batch(run: Run, loader: Loader) -> Iterator[Finding]:
    first = loader.epochs[0]
    is_for_training = loader.phase == "train" or events_of(run, loader, Prompts)
    if not (is_for_training and run.has_values and only_begins(run, loader)):
        return
    passes = [each for epoch in loader.epochs for each in epoch.passes.values()]
    rows = of_passes(run, passes, "slot", "part", "sample", "content")
    # A buffer that is refilled in place gives new contents under the old indices.
    key = ROOT_INDEX if draws_random_numbers(run, first) else pl.struct(ROOT_INDEX, "content")
    if rows.group_by("rank", "slot").agg(kinds=key.n_unique())["kinds"].max() != 1:
        return
    read, length = rows.select(ROOT_INDEX).n_unique(), first.length or 0
    repeats = (len(loader.epochs) - 1) * read
    if not 0 < read < length or repeats * math.log(read / length) > math.log(NOT_CHANCE):
        return
    rank = first.first.rank
    yield Finding(
        f"the loader was started {len(loader.epochs):,} times for one batch each, and always gave the same "
        f"{read:,} of {count_of(length, 'sample')}",
        severity="warning",
        ranks=first.ranks,
        dataset=loader.name,
        count=length - read,
        where=f"{loader.site}, {loader.name} loader, rank {rank}",
        evidence=[first_samples(run, {epoch.label: (epoch, rank) for epoch in loader.epochs[:FEWEST_STARTS]})],
        notes=[] if loader.phase == "train" else ["they are prompts: the rows that were trained on hold them"],
        help=f"`next(iter(loader))` begins a new pass: {_advice(loader)}",
    )

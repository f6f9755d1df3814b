from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, training_loaders
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, delivered
from ranktrace_analyzer.derived.samples.identity import has_own_datasets
from ranktrace_analyzer.derived.samples.repeats import distinct_and_repeated
from ranktrace_analyzer.derived.samples.sources import Sources, draws_by_source, sources_of
from ranktrace_analyzer.derived.samples.spread import DEVIATIONS, FEWEST_CONTENTS, SUSPICIOUS_SHARE
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule, tells_of_values

NOTICEABLE = 0.1  # of a source's stated share; in a long run, far less is beyond chance
_SHOWN_SOURCES, _COMPARED_DELIVERIES = 8, 2**20


def _shares(sources: Sources, counts: np.ndarray) -> Table:
    rows = {"": ["delivered", *["stated"] * (sources.stated is not None)]}
    for number, name in enumerate(sources.names[:_SHOWN_SOURCES]):
        stated = [] if sources.stated is None else [percent(sources.stated[number], 1)]
        rows[name] = [percent(counts[number], counts.sum()), *stated]
    return Table(rows)


def _off_its_weight(epoch: Epoch, sources: Sources, stated: np.ndarray, counts: np.ndarray) -> Finding | None:
    expected = stated * counts.sum()
    # The constant keeps a rare source's few draws from counting as a deviation.
    allowed = np.maximum(DEVIATIONS * np.sqrt(expected * (1 - stated)) + DEVIATIONS, NOTICEABLE * expected)
    if (excess := np.abs(counts - expected) / allowed).max() <= 1:
        return None
    worst = int(excess.argmax())
    help = "a source may run out, or be filtered after the mixing: mix last, and let a short source start again"
    if epoch.first.setting("replacement") is False:
        help = "without `replacement=True`, weights change only the order in which samples come"
    return Finding(
        f"{sources.names[worst]} makes up {percent(counts[worst], counts.sum())} of "
        f"{count_of(int(counts.sum()), 'delivery', 'deliveries')} in {epoch.label}, and its stated weight is "
        f"{percent(stated[worst], 1)}",
        "warning",
        ranks=epoch.ranks,
        dataset=epoch.loader.name,
        count=0,
        where=epoch.where,
        evidence=[_shares(sources, counts)],
        help=help,
        follows=("duplicate-samples", "dropped-samples"),
    )


def _count_distinct(frame: pl.DataFrame, key: pl.Expr) -> int:
    return len(distinct_and_repeated(frame.select(key).to_series().to_numpy())[0])


def _copies(run: Run, epoch: Epoch) -> Finding | None:
    """A dataset that holds one sample at several positions repeats it, whatever the sampler does."""
    frame = delivered(run, epoch).head(_COMPARED_DELIVERIES).read("position", "part", "sample", "content", "tag")
    if not len(frame) or frame["sample"].to_numpy().min() < 0 or has_own_datasets(run, epoch):
        return None
    # A blend tags each row of tokens with its corpus.
    has_tokens = any(use.structure.streams for use in structures_of(run, epoch.loader))
    value = pl.col("content") if has_tokens else pl.col("content") ^ pl.col("tag")
    positions, distinct = _count_distinct(frame, pl.col("position")), _count_distinct(frame, ROOT_INDEX)
    if frame["content"].min() != 0:
        distinct = min(distinct, _count_distinct(frame, value))
    if positions - distinct < max(FEWEST_CONTENTS, SUSPICIOUS_SHARE * positions) or distinct < FEWEST_CONTENTS:
        return None
    sources = sources_of(run, epoch)
    return Finding(
        f"{positions:,} positions that {epoch.label} read hold only {count_of(distinct, 'distinct sample')}",
        "note",
        ranks=epoch.ranks,
        dataset=epoch.loader.name,
        count=positions - distinct,
        where=epoch.where,
        evidence=[_shares(sources, draws_by_source(run, epoch, sources))] if sources else [],
        help="if that is not meant, see whether a source is listed twice, or is repeated until the others run out",
    )


def _has_sources(run: Run, loader: Loader) -> bool:
    return any(sources_of(run, epoch) for epoch in loader.epochs)


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    name, judged, unweighted = loader.name, 0, 0
    for epoch in loader.epochs:
        if (sources := sources_of(run, epoch)) is not None and sources.stated is not None:
            counts = draws_by_source(run, epoch, sources)
            if finding := _off_its_weight(epoch, sources, sources.stated, counts):
                yield finding
                return
            judged += int(counts.sum())
        else:
            unweighted += sum(epoch.passes[rank].samples for rank in one_rank_a_replica(run, epoch))
    if finding := _copies(run, loader.epochs[0]):
        yield finding
    if judged:
        total = judged + unweighted
        checked = f"{judged:,} of {total:,} deliveries" if unweighted else count_of(judged, "delivery", "deliveries")
        statement = f"each source's share of {checked} is its stated weight, within chance or a tenth"
        yield Verified(statement, name, judged, total, "sampled" if unweighted else "observed")
    else:
        yield Inapplicable(f"no weights were seen for sources of the {name} loader", name)


@tells_of_values
@rule
def mixture_shares(run: Run) -> Iterator[Outcome]:
    """Sources are trained on in other shares than their stated weights.

    ## What it checks

    Weights are read from a `WeightedRandomSampler` over a concatenation, from `interleave_datasets` on tables, and
    from Megatron's blends. Each source's share of an epoch must be its weight, within chance or a tenth of that
    weight. A dataset in which 15% or more of the positions are copies of others gets a note.

    ## Usual causes

    - `WeightedRandomSampler(..., replacement=False)` draws every sample once, whatever its weight.
    - A filter after the mixing removes more of one source.
    - `stopping_strategy="all_exhausted"` repeats a small source, or a blend names one corpus twice.

    ## How to fix it

    Filter each source and then mix. Draw with replacement. `ranktrace show` gives each source's share.

    ## What it leaves alone

    Sampling noise; weights that change from epoch to epoch; mixtures of streams, whose samples name no source.
    """
    for loader in training_loaders(run):
        # A bundle does not show whether weights were stated, only whether there were sources to weigh.
        if run.has_values or not _has_sources(run, loader):
            yield from _judge(run, loader)
        else:
            yield Skipped(NEEDS_VALUES, loader.name)

from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.layout import layout_of, one_rank_a_replica
from ranktrace_analyzer.derived.loaders.samplers import Sampling, sampling_of
from ranktrace_analyzer.derived.samples.agreement import agreement_of
from ranktrace_analyzer.derived.samples.deliveries import delivered
from ranktrace_analyzer.derived.samples.identity import BY_CONTENT, by_value, doubt_about, has_own_datasets
from ranktrace_analyzer.derived.samples.repeats import is_among, repeats_of
from ranktrace_analyzer.derived.samples.spread import mirrored_readers, starts_of_readers
from ranktrace_analyzer.derived.samples.tally import Tally, tally_of
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.samples.duplicate_causes import (
    across_rounds,
    index_cause,
    one_content,
    repeats_by_content,
)
from ranktrace_analyzer.rules.samples.tables import also_in, first_samples_by_rank, held_in_other_orders, unmatchable


def _first_round_is_shared_out(run: Run, epoch: Epoch, ranks: list[int], tally: Tally) -> bool:
    """An endless sampler goes round its dataset many times in one pass, and deals it anew each time."""
    length = epoch.length or 0
    if tally.delivered <= length + sampling_of(run, epoch).padding_budget:
        return False
    heads = (delivered(run, epoch, [rank]).head(length // len(ranks)) for rank in ranks)
    first = Pieces.of(run.workers, (piece for head in heads for piece in head.pieces))
    return len(first) > len(ranks) and repeats_of(first, pl.col("sample")).distinct == len(first)


def _is_by_design(sampling: Sampling, tally: Tally, is_mirrored: bool) -> bool:
    if sampling.repeats:
        return True
    if is_mirrored:  # one sample goes to several ranks, to be augmented apart
        return bool(sampling.custom and sampling.splits and not tally.same_content)
    # Independent draws with replacement repeat inside a rank too.
    return sampling.replaces or tally.within > sampling.padding_budget


def _repeats_by_index(run: Run, epoch: Epoch, tally: Tally) -> Outcome | None:
    sampling, ranks, name = sampling_of(run, epoch), one_rank_a_replica(run, epoch), epoch.loader.name
    if tally.across <= sampling.padding_budget:
        if tally.across and len(tally.repeated) == tally.delivered - tally.across - tally.within:
            return Skipped(f"every {name} sample went to several ranks, and padding could explain so few", name)
        return None
    if sampling.custom and _first_round_is_shared_out(run, epoch, ranks, tally):
        statement = "ranks do not repeat each other's indices in the first round of an endless sampler"
        return Verified(statement, name, (epoch.length or 0) // len(ranks) * len(ranks), tally.delivered, "sampled")
    rows = delivered(run, epoch, ranks)
    starts = rows.collect(lambda frame: starts_of_readers(frame.rename({"rank": "reader"})), "rank", "sample")
    mirrored = mirrored_readers(starts, "sample")
    cause = index_cause(run, epoch, ranks, mirrored)
    if not cause.is_setting and _is_by_design(sampling, tally, bool(mirrored)):
        return Inapplicable(f"the {name} loader's sampler repeats samples by design", name)
    if not cause.is_setting and epoch.phase != "train":
        return Inapplicable(f"ranks evaluate the same {name} samples, which matters only in merged results", name)
    if tally.relation == "unknown":
        return unmatchable(run, epoch.loader, doubt_about(run, epoch, BY_CONTENT) or "random")
    if sampling.custom and not mirrored and not cause.is_setting and (skipped := across_rounds(run, epoch)):
        return skipped
    is_repeated = is_among(pl.col("sample"), tally.repeated)
    holding = rows.collect(lambda frame: frame.filter(is_repeated).select("rank").unique(), "rank", "sample")
    holders = holding["rank"].unique().sort()
    notes = [
        f"{tally.across:,} of {tally.delivered:,} deliveries are repeats; padding explains {sampling.padding_budget}"
    ]
    is_meant = sampling.named_for_repeats and not cause.is_setting and not mirrored
    return Finding(
        f"{count_of(len(tally.repeated), 'sample')} went to more than one rank in {epoch.label}: {cause.says}",
        severity="note" if is_meant else "error",
        ranks=holders.to_list(),
        samples=tally.repeated,
        evidence=[first_samples_by_rank(run, epoch, holders.to_list()), *filter(None, [tally.coverage])],
        notes=[*notes, "the sampler's name suggests that it means to"] if is_meant else notes,
        help=cause.help,
        follows=("dataset-mismatch",),
    )


def _readers(run: Run, epoch: Epoch) -> str | None:
    """Who shares an epoch's samples, and must not repeat each other's."""
    info, names = epoch.first.info, []
    if len(one_rank_a_replica(run, epoch)) > 1 and (epoch.phase == "train" or not _by_value(run, epoch)):
        names.append("ranks")
    if info.stream and info.workers > 1:
        names.append("workers")
    return " and ".join(names) or None


def _by_value(run: Run, epoch: Epoch) -> bool:
    return tally_of(run, epoch) is None or has_own_datasets(run, epoch)


def _judge(run: Run, epoch: Epoch) -> Outcome | None:
    """None if it has no repeats."""
    if found := one_content(run, epoch):
        return found
    loader, tally, readers = epoch.loader, tally_of(run, epoch), _readers(run, epoch)
    if tally is not None and readers and not _by_value(run, epoch):
        if outcome := _repeats_by_index(run, epoch, tally):
            return outcome
        agreement = agreement_of(run, loader)
        if agreement.permuted and not sampling_of(run, epoch).splits:  # `dataset-mismatch` judges only known samplers
            return repeats_by_content(run, epoch) or held_in_other_orders(loader)
        return held_in_other_orders(loader) if agreement.differs else None
    if not run.has_values:
        return Skipped(NEEDS_VALUES, loader.name)
    if readers and (outcome := repeats_by_content(run, epoch)):
        return outcome
    doubt = doubt_about(run, epoch, by_value(run, epoch))
    if doubt == "unreadable" or (doubt and readers):
        return unmatchable(run, loader, doubt)
    return None


def _under_assumed_layout(run: Run, epoch: Epoch, finding: Finding) -> None:
    layout = layout_of(run, epoch)
    if layout.assumed and len(finding.ranks) > 1 and finding.severity != "note":
        finding.severity = "warning"
        finding.notes.append(
            f"{count_of(layout.replicas, 'data-parallel replica')} were assumed, from {layout.source}. If these ranks "
            "are model-parallel peers, state the layout, as in `check --layout dp=4,tp=2`"
        )


def _without_repeats(run: Run, loader: Loader, clean: list[Epoch]) -> Outcome:
    layout, readers = layout_of(run, clean[0]), _readers(run, clean[0])
    if layout.assumed and layout.replicas < len(clean[0].ranks):
        reason = f"some ranks were assumed from {layout.source} to be peers, which may share {loader.name} samples"
        return Skipped(reason, loader.name, "state the layout with --layout")
    checked, total = (
        sum(each.samples for epoch in own for each in epoch.passes.values()) for own in (clean, loader.epochs)
    )
    count = count_of(checked, "delivery", "deliveries")
    if not readers:
        statement = f"{count} are not all one content"
    elif _by_value(run, clean[0]):
        statement = f"{readers} share no more of {count} than a dataset's own duplicates would explain"
    else:
        padded = max(tally.across for epoch in clean if (tally := tally_of(run, epoch)))
        beyond = f", beyond {count_of(padded, 'padded repeat')} a pass" if padded else ""
        statement = f"ranks do not repeat each other's indices in {count}{beyond}"
    return Verified(statement, loader.name, checked, total)


@rule
def duplicate_samples(run: Run) -> Iterator[Outcome]:
    """Ranks or loader workers were given the same samples.

    ## What it checks

    In each epoch, data-parallel replicas must not share more samples than their sampler needs for padding. Samples are
    matched by index where ranks hold one dataset, and by content in streams. It also fires when nearly every index
    gives one and the same content.

    ## Usual causes

    - The loader has no `DistributedSampler`, or was not passed through `accelerator.prepare`.
    - The sampler's seed depends on the rank, so each rank takes its share of another permutation.
    - The sampler was given the local rank, which repeats on every node.
    - An `IterableDataset` is not split by rank, or not by worker.
    - Records lack the keys that the dataset reads, so all become one prompt.

    ## How to fix it

    Give every rank the same seed and its global rank. In a stream, keep only the share of
    `rank * num_workers + worker_id`.

    ## What it leaves alone

    Padding; model-parallel peers; sampling with replacement; GRPO's repeated prompts and repeated augmentation; a
    dataset's own duplicates; every rank evaluating everything.
    """
    for loader in used_loaders(run):
        outcomes = [(epoch, _judge(run, epoch)) for epoch in loader.epochs if epoch.first.batches]
        faulty = [(epoch, outcome) for epoch, outcome in outcomes if isinstance(outcome, Finding)]
        if faulty:
            epoch, finding = faulty[0]
            finding.dataset, finding.where = loader.name, epoch.where
            _under_assumed_layout(run, epoch, finding)
            finding.notes += also_in([epoch for epoch, _ in faulty])
            yield finding
            continue
        yield from (outcome for _, outcome in outcomes if outcome is not None)
        if clean := [epoch for epoch, outcome in outcomes if outcome is None]:
            yield _without_repeats(run, loader, clean)

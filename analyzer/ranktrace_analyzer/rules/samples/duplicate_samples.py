from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, used_loaders
from ranktrace_analyzer.derived.loaders.layout import layout_of, one_rank_a_replica
from ranktrace_analyzer.derived.loaders.samplers import claims_of, draws_random_numbers
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.derived.samples.spread import mirrored_readers
from ranktrace_analyzer.derived.samples.tally import Tally, tally_of
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.samples.duplicate_causes import index_cause, one_content, repeats_by_content
from ranktrace_analyzer.rules.samples.tables import also_in, first_samples_by_rank

_NAME_IDS = "name a field that holds sample ids with `record --id-field`"


def _first_round_is_shared_out(frame: pl.DataFrame, length: int, replicas: int, padding: int) -> bool:
    """An endless sampler goes round its dataset many times in one pass, and deals it anew each time."""
    if len(frame) <= length + padding:
        return False
    first = frame.group_by("rank").head(length // replicas)["sample"]
    return len(first) > replicas and first.n_unique() == len(first)


def _repeats_by_index(run: Run, epoch: Epoch, tally: Tally) -> Outcome | None:
    claims, ranks, name = claims_of(run, epoch), one_rank_a_replica(run, epoch), epoch.loader.name
    if tally.across <= claims.padding_budget:
        return None
    frame = deliveries(run, epoch, "sample").filter(pl.col("rank").is_in(ranks))
    if claims.custom and _first_round_is_shared_out(frame, epoch.length or 0, len(ranks), claims.padding_budget):
        return None
    mirrored = mirrored_readers(frame.rename({"rank": "reader"}), "sample")
    cause = index_cause(run, epoch, ranks, mirrored)
    # A sampler that sends one sample to several ranks, to be augmented apart, is repeated augmentation.
    augments = claims.custom and claims.splits and not tally.same_content and mirrored
    by_design = claims.repeats or augments or (claims.replaces or tally.within > claims.padding_budget) and not mirrored
    if by_design and not cause.is_setting:
        return Skipped(f"the {name} loader's sampler repeats samples by design")
    if epoch.phase != "train" and not cause.is_setting:
        return Skipped(f"ranks evaluate the same {name} samples, which matters only in merged results")
    if tally.relation == "unknown":
        return Skipped(f"ranks read the same {name} indices, but random contents hide whose data it is: {_NAME_IDS}")
    holders = (
        frame.filter(pl.col("sample").is_in(pl.Series(tally.repeated).implode()))["rank"].unique().sort().to_list()
    )
    return Finding(
        f"{count_of(len(tally.repeated), 'sample')} went to more than one rank in {epoch.label}: {cause.says}",
        ranks=holders,
        samples=tally.repeated,
        evidence=[first_samples_by_rank(run, epoch, holders), *filter(None, [tally.coverage])],
        notes=[
            f"{tally.across:,} of {tally.delivered:,} deliveries are repeats; padding explains {claims.padding_budget}"
        ],
        help=cause.help,
        follows=("dataset-mismatch",),
    )


def _is_shared_out(epoch: Epoch) -> bool:
    return len(epoch.ranks) > 1 or epoch.first.info["workers"] > 1


def _judge(run: Run, epoch: Epoch) -> Outcome | None:
    if found := one_content(run, epoch):
        return found
    tally = tally_of(run, epoch)
    by_index = tally is not None and tally.relation != "own"
    if not run.has_values and not (by_index and len(one_rank_a_replica(run, epoch)) > 1):
        return Skipped(NEEDS_VALUES)
    if tally is not None and by_index:
        outcome = _repeats_by_index(run, epoch, tally)
    elif found := repeats_by_content(run, epoch):
        outcome = found
    elif _is_shared_out(epoch) and not deliveries(run, epoch, "content")["content"].max():
        return Skipped(f"{epoch.loader.name} samples have no index, and content that cannot be read: {_NAME_IDS}")
    else:
        return None
    layout = layout_of(run, epoch)
    if isinstance(outcome, Finding) and layout.assumed and len(outcome.ranks) > 1:
        outcome.severity = "warning"
        outcome.notes.append(
            f"{count_of(layout.replicas, 'data-parallel replica')} were assumed, from {layout.source}. If these ranks "
            "are model-parallel peers, state the layout, as in `check --layout dp=4,tp=2`"
        )
    return outcome


def _verified(run: Run, clean: list[Epoch]) -> Verified:
    name, tallies = clean[0].loader.name, [tally for epoch in clean if (tally := tally_of(run, epoch))]
    delivered = sum(len(deliveries(run, epoch, "batch")) for epoch in clean)
    if len(one_rank_a_replica(run, clean[0])) == 1:
        return Verified(f"{name} has one replica, and its {count_of(delivered, 'delivery', 'deliveries')} vary")
    padded = max((tally.across for tally in tallies if tally.relation == "shared"), default=0)
    beyond = f", beyond {count_of(padded, 'padded repeat')} a pass" if padded else ""
    return Verified(f"ranks do not repeat each other's {name} samples in {delivered:,} deliveries{beyond}")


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
        yield from (outcome for _, outcome in outcomes if isinstance(outcome, Skipped))
        if faulty := [(epoch, outcome) for epoch, outcome in outcomes if isinstance(outcome, Finding)]:
            epoch, finding = faulty[0]
            finding.dataset, finding.where = loader.name, epoch.where
            finding.notes += also_in([epoch for epoch, _ in faulty])
            yield finding
        elif clean := [epoch for epoch, outcome in outcomes if outcome is None]:
            yield _verified(run, clean)
            tally = tally_of(run, clean[0])
            by_content = _is_shared_out(clean[0]) and (tally is None or tally.relation == "own")
            if by_content and draws_random_numbers(run, clean[0]) and not run.info["id_field"]:
                yield Skipped(
                    f"fetching {loader.name} samples is random, and augmentation would hide repeats: {_NAME_IDS}"
                )

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.tables import REMOVED
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epochs, used_loaders
from ranktrace_analyzer.derived.loaders.layout import layout_of, one_rank_a_replica
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.derived.samples.agreement import agreement_of
from ranktrace_analyzer.derived.samples.deliveries import delivered, deliveries, has_indices, place_of
from ranktrace_analyzer.derived.samples.stored import all_samples
from ranktrace_analyzer.derived.samples.tally import Tally, tally_of
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Severity, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_numbers, name_ranks
from ranktrace_analyzer.reading.attempts import CLAIMED_WORLD
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.samples.removals import (
    filtered_rows,
    replaced_samples,
    skipped_batches,
    unapplied_batches,
)
from ranktrace_analyzer.rules.samples.restarted import stuck_on_first_batch
from ranktrace_analyzer.rules.samples.tables import also_in, held_in_other_orders

MOST_TAIL = 1 / 6  # of a dataset; to lose more in each epoch is no detail, however large the batches
_CAUSES = ("duplicate-samples", "dataset-mismatch", "empty-pack", "peer-batch-mismatch", "resume-replay")


def _budget(run: Run, epoch: Epoch) -> int:
    # A pass without gradients over the training set is not an evaluation of it.
    trained = {(each.first.roots, each.first.info.view) for each in used_loaders(run) if each.phase == "train"}
    is_training_set = epoch.phase == "train" or (epoch.first.roots, epoch.first.info.view) in trained
    return sampling_of(run, epoch).drop_budget if is_training_set else 0


def _read_elsewhere(run: Run, epoch: Epoch, tally: Tally) -> bool:
    """Whether another loader reads what this one leaves: two samplers that split one dataset."""
    others = {each.loader: each for each in epochs(run) if each.first.roots == epoch.first.roots}
    found = [deliveries(run, each, "sample")["sample"] for loader, each in others.items() if loader is not epoch.loader]
    if not found or not len(tally.missing_samples):
        return False
    own = deliveries(run, epoch, "sample")["sample"]
    return any(np.isin(tally.missing_samples, each).any() and not np.isin(each, own).any() for each in found)


def _why_not_judged(run: Run, epoch: Epoch, tally: Tally) -> Skipped | None:
    sampling, name = sampling_of(run, epoch), epoch.loader.name
    if sampling.splits and not tally.same_view:
        return Skipped(f"the {name} dataset differs from rank to rank", name)
    if sampling.resumed:
        return Inapplicable(f"the {name} loader began partway through a pass", name)
    if sampling.replaces or sampling.repeats or tally.within > sampling.padding_budget:
        return Inapplicable(f"the {name} loader draws with repeats", name)
    if sampling.subsamples or (sampling.custom and _read_elsewhere(run, epoch, tally)):
        return Inapplicable(f"the {name} loader reads part of its dataset by design", name)
    if any(each.failed_batches for each in epoch.passes.values()):
        return Skipped(f"the {name} loader lost batches to exceptions", name)
    return None


def _cause(run: Run, epoch: Epoch, tally: Tally) -> tuple[str, str]:
    sampling, shares = sampling_of(run, epoch), epoch.first.setting(*CLAIMED_WORLD) or 1
    readers = len(layout_of(run, epoch).groups(epoch.ranks))
    if sampling.splits > 1:
        return "the data is sharded twice", "remove the `DistributedSampler`: the library's loader already shards"
    if shares > readers:
        says = f"the sampler makes {shares} shares, and {count_of(readers, 'rank')} read one"
        return says, "run the loop on every rank, or give the sampler the true number of replicas"
    if sampling.drops_last and tally.missing <= sampling.drop_budget:
        return "`drop_last` discards the end", "set `drop_last=False` for evaluation"
    if sampling.custom:
        return f"{sampling.sampler} leaves them out", "see what it does with a short last step, and with long samples"
    if readers == 1:
        return "the sampler does not draw them", "make the sampler from the dataset that the loader gets"
    return "no rank's sampler draws them", "give every rank's sampler the same dataset, seed and epoch"


def _is_shuffled_tail(run: Run, faulty: list[tuple[Epoch, Tally]]) -> bool:
    """Whether what is left out is less than one global batch, and other samples each time: `drop_last` by hand."""
    for epoch, tally in faulty:
        sizes = (epoch.passes[rank].largest_batch for rank in one_rank_a_replica(run, epoch))
        if epoch.phase != "train" or tally.missing >= sum(sizes) or tally.missing > MOST_TAIL * tally.length:
            return False
    epoch, tally = faulty[0]
    if len(faulty) > 1:
        return any(not np.array_equal(tally.missing_samples, other.missing_samples) for _, other in faulty[1:])
    positions = delivered(run, epoch, [epoch.first.rank]).read("position")["position"]
    return not positions.is_sorted() and not positions.is_sorted(descending=True)


def _finding(run: Run, faulty: list[tuple[Epoch, Tally]]) -> Finding:
    epoch, tally = faulty[0]
    says, help = _cause(run, epoch, tally)
    sampling, notes = sampling_of(run, epoch), also_in([epoch for epoch, _ in faulty])
    if len(tally.missing_samples):
        notes.insert(0, f"never read: {name_numbers('sample', tally.missing_samples.tolist(), 12)}")
    severity: Severity = "warning" if sampling.custom else "error"
    # Repeated augmentation spends an epoch on several views of fewer samples.
    are_views = len(tally.repeated) == tally.length - tally.missing and not tally.same_content
    if sampling.custom and sampling.splits and are_views:
        severity = "note"
        notes.append("each of the others goes to several ranks, with a different content on each")
    elif sampling.named_for_repeats and tally.within + tally.across:
        severity = "note"
        notes.append("others come more than once, as the sampler's name suggests")
    elif sampling.splits <= 1 and _is_shuffled_tail(run, faulty):
        severity, says, help = "note", "the end of the shuffled order does not fill a global batch", ""
    return Finding(
        f"{epoch.label} misses {tally.missing:,} of {count_of(tally.length, 'sample')}: {says}",
        severity=severity,
        ranks=epoch.ranks,
        dataset=epoch.loader.name,
        samples=tally.missing_samples,
        count=tally.missing,
        where=epoch.where,
        evidence=[tally.coverage] if tally.coverage else [],
        notes=notes,
        help=help,
        follows=_CAUSES,
    )


def _verified(loader: Loader, sound: list[Tally]) -> Verified:
    dropped = max(tally.missing for tally in sound)
    read = f"all but at most {dropped:,} (drop_last) of" if dropped else "all"
    finished = count_of(len(sound), "finished epoch" if loader.phase == "train" else "finished pass")
    statement = f"{finished} read {read} {count_of(sound[0].length, 'sample')}"
    if any(root.processed for root in loader.first.info.roots):
        statement += " of the processed data"
    return Verified(statement, loader.name, len(sound), len(loader.epochs))


def _unread(run: Run, loader: Loader) -> Iterator[Outcome]:
    name, faulty, sound = loader.name, [], []
    for epoch in loader.epochs:
        tally = tally_of(run, epoch) if epoch.finished else None
        if tally is None or not tally.length:
            continue
        if tally.missing <= _budget(run, epoch):
            sound.append(tally)
        elif skipped := _why_not_judged(run, epoch, tally):
            yield skipped
        else:
            faulty.append((epoch, tally))
    if faulty:
        yield (finding := _finding(run, faulty))
        if finding.severity == "note":
            yield Inapplicable(f"the {name} loader leaves samples out by design", name)
    elif sound and agreement_of(run, loader).differs:
        yield held_in_other_orders(loader)
    elif sound:
        yield _verified(loader, sound)
    elif not loader.first.info.stream and loader.first.batches and not has_indices(run, loader.epochs[0]):
        yield Skipped(f"the {name} loader draws keys and not indices, so there is no list to compare with", name)
    elif loader.first.info.length is None:
        yield Skipped(f"the {name} data is a stream, with no list of samples to compare with", name)
    elif not any(epoch.finished for epoch in loader.epochs):
        yield Skipped(f"no pass of the {name} loader was recorded to its end on every rank", name)


@derived
def _any_removed(run: Run) -> bool:
    return all_samples(run).total(pl.col("row") == REMOVED) > 0


def _removed_by_collator(run: Run, loader: Loader) -> Iterator[Finding]:
    frames = ((epoch, delivered(run, epoch).filter(row=REMOVED)) for epoch in loader.epochs if _any_removed(run))
    removed = [(epoch, frame) for epoch, frame in frames if len(frame)]
    if removed:
        (epoch, first), every = removed[0], pl.concat(frame for _, frame in removed)
        count = every["sample"].n_unique() if every["sample"].min() != -1 else len(first)
        yield Finding(
            f"the collator removed {count_of(count, 'sample')} on {name_ranks(every['rank'].unique())}",
            severity="warning",
            ranks=every["rank"].unique().to_list(),
            dataset=loader.name,
            samples=every["sample"],
            count=count,
            where=place_of(run, epoch, first["rank"][0], first["batch"][0]),
            help="filter the dataset before the loader, so that batches keep their size and the loss is visible",
            follows=("empty-pack",),
        )


@rule
def dropped_samples(run: Run) -> Iterator[Outcome]:
    """Samples never reached the model.

    ## What it checks

    An epoch that every rank finished must cover its dataset, but for what `drop_last` may discard (under one global
    batch). Evaluation may drop nothing. It also reports samples that a collator removed, rows that a training library
    filtered out or that a batched `map` left out as it tokenized them, and samples for which the dataset hands out
    another of its rows. It warns of a run that ends with backward passes made and its optimizer never stepped.
    If the weights of such a run could not be read, as under FSDP or ZeRO-3, the rule is skipped.
    A loader of training samples, or of prompts for rollouts, must not give one and the same batch each time that it is
    started again.

    ## Usual causes

    - The data is sharded twice: by a `DistributedSampler`, and again by `accelerator.prepare`.
    - A packing sampler discards a short last step, or samples that exceed its capacity.
    - `drop_last=True` on an evaluation loader.
    - Truncation left nothing to train on, and the library removed those rows.
    - A lazy dataset draws another row when one is too long, or fails to encode.
    - `next(iter(loader))` is called at every step.

    ## How to fix it

    Shard once. Deal a short last step out to the ranks. Raise `max_length` if a library's filter removes rows.

    ## What it leaves alone

    Passes that were abandoned or resumed; sampling with replacement; samplers over a stated subset; streams; a map
    that packs rows or cuts them into chunks. The job's own filters, and batches that it skips after an exception, are
    notes. So is the tail of a shuffled epoch under any sampler, if it is less than one global batch, at most a sixth of
    the data, and not always the same samples. One fixed batch may be looked at again and again, if it is not trained
    on, and Lightning's `overfit_batches` is taken as meant.
    """
    yield from filtered_rows(run)
    for loader in used_loaders(run):
        yield from list(stuck_on_first_batch(run, loader)) or _unread(run, loader)
        yield from _removed_by_collator(run, loader)
        yield from replaced_samples(run, loader)
        yield from skipped_batches(run, loader)
        yield from unapplied_batches(run, loader)

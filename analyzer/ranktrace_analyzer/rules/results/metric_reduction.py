from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epoch_of_pass, used_loaders
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.loaders.steps import of_loader
from ranktrace_analyzer.derived.ranks.collectives import entries_outside_training
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.derived.results.evaluated import Evaluated, evaluated
from ranktrace_analyzer.derived.results.origins import origins
from ranktrace_analyzer.derived.results.reductions import (
    Reading,
    Reduction,
    Unread,
    numbers_of,
    readings_of,
    reductions,
)
from ranktrace_analyzer.derived.results.values import values
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, some_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import judges_evaluation, rule, tells_of_values

VISIBLE = 1e-3  # of a figure; a smaller error does not show in its first three digits

_MOST_REASONS = 4
_UNREAD = {
    "not kept": "what is reduced at {} was not kept: the recorder keeps only sums and averages of a few numbers",
    "unequally often": "ranks reduce at {} unequally often, so their numbers were not compared",
}


def _mean_of_means(epoch: Epoch, reduction: Reduction, sent: np.ndarray, reading: Reading) -> Finding | None:
    counts = reading.counts
    if counts is None or (counts == counts[:, :1]).all():
        return None
    reported, exact = sent.mean(), np.average(sent, 1, counts).mean()
    is_visible = abs(reported - exact) > VISIBLE * abs(exact)
    uneven = counts[np.ptp(counts, axis=1).argmax()].astype(int)
    most, fewest = int(uneven.argmax()), int(uneven.argmin())
    return Finding(
        f"each rank's own mean is all-reduced, though rank {epoch.ranks[most]} took its mean over "
        f"{count_of(uneven[most], reading.noun)} and rank {epoch.ranks[fewest]} over {uneven[fewest]:,}",
        "warning" if is_visible else "note",
        ranks=epoch.ranks,
        dataset=epoch.loader.name,
        count=0,
        where=f"{reduction.site}, {epoch.loader.name} loader, {epoch.label}",
        notes=[
            "their average is not the mean of the dataset, and changes with the number of ranks"
            if is_visible
            else "here their average is within 0.1% of the mean of the dataset"
        ],
        help="all-reduce the sum and the count, and divide afterwards",
    )


def _faults_and_doubts(run: Run, rows: Evaluated) -> Iterator[Finding | Skipped]:
    epoch, name = rows.epoch, rows.epoch.loader.name
    for each in reductions(run, epoch):
        if isinstance(each, Unread):
            if not each.is_integer:
                yield Skipped(_UNREAD[each.why].format(each.site), name)
            continue
        for sent, reading in zip(np.moveaxis(each.sent, 2, 0), readings_of(run, rows, each)):
            if reading.kind == "unknown":
                reason = f"a number that is all-reduced at {each.site} could not be told to be a sum or a mean"
                yield Skipped(reason, name)
            elif finding := _mean_of_means(epoch, each, sent, reading):
                yield finding


def _is_shared_out(rows: Evaluated) -> bool:
    return any(len(np.unique(rows.key[share.start : share.stop])) < rows.distinct for share in rows.shares.values())


def _judge_pass(run: Run, epoch: Epoch) -> list[Finding | Skipped] | None:
    """None if every rank evaluated all of it, so that no way of merging could be wrong."""
    # A job may leave a pass early on purpose, as a trial evaluation does.
    was_left_early = not (run.gaps or run.doubts or has_failed(run))
    if not (epoch.finished or was_left_early) or (rows := evaluated(run, epoch)) is None:
        name = epoch.loader.name
        return [Skipped(f"a pass of the {name} loader reduces numbers, and was not seen whole on every rank", name)]
    return list(_faults_and_doubts(run, rows)) if _is_shared_out(rows) else None


def _verified(run: Run, loader: Loader, epochs: list[Epoch]) -> Verified | Skipped:
    made = [each for epoch in epochs for each in reductions(run, epoch)]
    unread = [each for each in made if isinstance(each, Unread)]
    if len(unread) == len(made):
        return Skipped(_UNREAD[unread[0].why].format(unread[0].site), loader.name)
    passes = some_of(len(epochs), count_of(len(loader.epochs), "pass"), len(loader.epochs))
    statement = f"ranks all-reduce only counts, sums of losses, and means over equal counts, in {passes}"
    if lines := len({each.site for each in unread}):
        statement += f", besides integers from {count_of(lines, 'line')} that were not read"
    return Verified(statement, loader.name, len(epochs), len(epochs))


def _judge_reductions(run: Run, loader: Loader, reducing: list[Epoch]) -> Sequence[Outcome]:
    judged = {epoch: own for epoch in reducing if (own := _judge_pass(run, epoch)) is not None}
    outcomes = [outcome for own in judged.values() for outcome in own]
    if findings := [each for each in outcomes if isinstance(each, Finding)]:
        return [min(findings, key=lambda finding: finding.severity == "note")]
    if outcomes:
        return list(dict.fromkeys(outcomes))[:_MOST_REASONS]
    if not judged:
        reason = f"numbers are all-reduced only where every rank evaluates all of the {loader.name} loader"
        return [Inapplicable(reason, loader.name)]
    return [_verified(run, loader, list(judged))]


def _may_be_merged(run: Run, rows: Evaluated) -> bool:
    """Whether anything after the evaluation's start could have brought the ranks' shares together."""
    epoch, own = rows.epoch, rows.epoch.first
    if any(origin.epoch is epoch or origin.result.time > own.info.time for origin in origins(run)):
        return True
    if len(numbers_of(run, epoch).filter(pl.col("kind") != "loss")):
        return True
    training = [
        pass_id for (rank, pass_id), each in epoch_of_pass(run).items() if rank == own.rank and each.phase == "train"
    ]
    later = entries_outside_training(run).filter(
        pl.col("pass_id") >= own.id, ~pl.col("pass_id").is_in(training), rank=own.rank
    )
    calls = later.filter(pl.col("op") != "barrier")
    # An object is about something else if it holds lists, and none has an entry for each row or batch.
    lists = values(run).of_kind("sent-rows").filter(rank=own.rank).group_by(collective="owner").agg("size")
    fitting = [own.batches, *range(own.samples - len(rows) + rows.distinct, own.samples + 1)]
    others = lists.filter(~pl.col("size").list.eval(pl.element().is_in(fitting)).list.any())["collective"]
    return len(calls.filter(~(pl.col("op").str.ends_with("object") & pl.col("collective").is_in(others.implode())))) > 0


def _never_merged(rows: Evaluated) -> Finding:
    epoch = rows.epoch
    return Finding(
        f"rank {epoch.first.rank} evaluated {epoch.first.samples:,} of {count_of(rows.distinct, 'sample')}, and "
        "nothing was seen to merge the ranks' shares",
        "note",
        ranks=epoch.ranks,
        dataset=epoch.loader.name,
        count=0,
        where=epoch.where,
        notes=["a figure that one rank prints is then of its share alone"],
        help="all-reduce the sums and the counts, or gather the predictions",
    )


def _nothing_reduced(name: str) -> Inapplicable:
    return Inapplicable(f"no number of the {name} loader was seen to be all-reduced", name)


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    name = loader.name
    shared = [epoch for epoch in loader.epochs if len(one_rank_a_replica(run, epoch)) > 1]
    if not shared:
        yield Inapplicable(f"one replica evaluates the {name} loader alone", name)
        return
    if not run.has_values:
        is_reduced = len(of_loader(entries_outside_training(run).filter(pl.col("op").str.ends_with("reduce")), loader))
        yield Skipped(NEEDS_VALUES, name) if is_reduced else _nothing_reduced(name)
        return
    finished = [rows for epoch in shared if epoch.finished and (rows := evaluated(run, epoch))]
    if finished and not any(map(_is_shared_out, finished)):
        yield Inapplicable(f"every rank evaluates all of the {name} loader", name)
    elif reducing := [epoch for epoch in shared if reductions(run, epoch)]:
        yield from _judge_reductions(run, loader, reducing)
    elif not finished:
        yield Skipped(f"no pass of the {name} loader was recorded to its end on every rank", name)
    else:
        rows, is_whole = finished[-1], not (run.gaps or run.doubts or has_failed(run))
        # Prompts are generated from, and what comes of them is then trained on.
        is_evaluated = rows.epoch.first.called and not rows.epoch.first.steps
        if is_whole and _is_shared_out(rows) and is_evaluated and not _may_be_merged(run, rows):
            yield _never_merged(rows)
        yield _nothing_reduced(name)


@tells_of_values
@judges_evaluation
@rule
def metric_reduction(run: Run) -> Iterator[Outcome]:
    """An evaluation's figure is an average of the ranks' means, which were taken over unequal counts.

    ## What it checks

    Each number that ranks all-reduce during or after an evaluation is compared with the losses that they
    computed and the rows that they had. If it is each rank's own mean loss, or a fraction of its own rows, all ranks
    must have had as many targets. An evaluation that is shared out and never merged gets a note.

    ## Usual causes

    - Each rank divides by its own count, and the quotients are summed and divided by the world size.
    - Ranks have equally many rows but not equally many tokens, or a sampler that does not pad.
    - Rank 0 prints its own accuracy.

    ## How to fix it

    All-reduce the sum and the count, and divide afterwards.

    ## What it leaves alone

    Sums and counts that are reduced apart; equal counts; a training loss that is reduced for logging. An error of
    under 0.1% is a note. A number that it cannot explain, such as an F1 score, makes it skip. So do floats that it
    cannot compare: over 1,024 at once, a maximum or a product, or a line that ranks run unequally often.
    Integers can hold no mean, so such ones are only mentioned, unless nothing else is reduced.
    """
    for loader in used_loaders(run):
        if loader.phase == "evaluate":
            yield from _judge(run, loader)

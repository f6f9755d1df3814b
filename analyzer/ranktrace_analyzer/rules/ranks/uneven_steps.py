from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule


def _communicates_each_step(run: Run, epoch: Epoch, ahead: Pass) -> bool:
    if epoch.phase == "train" and ahead.synced:
        return True
    entered = run.table("collectives", "pass_id", "batch").filter(rank=ahead.rank, pass_id=ahead.id)["batch"]
    return entered.n_unique() >= max(2, ahead.batches - 1)


def _made_up_for_it(run: Run, short: Pass, ahead: Pass) -> bool:
    """A loop may stop all ranks together, feed the short one dummy batches, or vary its micro-batches a step."""
    if ahead.calls <= short.calls and (ahead.calls or ahead.batches == short.batches + 1):
        return True
    if has_failed(run) or not all(process.ended for process in run.processes.values()):
        return False
    steps = run.table("calls", "step").group_by("rank").agg(pl.col("step").max())
    return steps["step"].n_unique() == 1


def _ran_out(run: Run, epoch: Epoch) -> Finding | None:
    members = epoch.passes.values()
    short = min((each for each in members if each.finished), key=lambda each: each.batches, default=None)
    ahead = max(members, key=lambda each: each.batches)
    if short is None or ahead.batches <= short.batches or any(each.joined for each in members):
        return None
    if not _communicates_each_step(run, epoch, ahead) or _made_up_for_it(run, short, ahead):
        return None
    groups: dict[tuple[int, bool], list[int]] = {}
    for each in members:
        groups.setdefault((each.batches, each.finished), []).append(each.rank)
    rows = {
        name_ranks(ranks): [count_of(batches, "batch"), "ran out" if finished else "went on"]
        for (batches, finished), ranks in sorted(groups.items())[:8]
    }
    return Finding(
        f"{name_ranks(groups[short.batches, True])} ran out after {count_of(short.batches, 'batch')} while rank "
        f"{ahead.rank} went on, in a loop that communicates at every step",
        ranks=groups[short.batches, True],
        dataset=epoch.loader.name,
        where=epoch.where,
        evidence=[Table(rows)],
        help="give every rank the same number of batches, or wrap the loop in `with model.join():`",
        follows=("empty-pack", "dataset-mismatch"),
    )


def _judge(run: Run, loader: Loader) -> Outcome:
    name, shared = loader.name, [epoch for epoch in loader.epochs if len(epoch.ranks) > 1]
    if not shared:
        return Inapplicable(f"only one rank reads the {name} loader" if run.world > 1 else "the run has one rank", name)
    if finding := next(filter(None, (_ran_out(run, epoch) for epoch in shared)), None):
        return finding
    finished = [epoch for epoch in shared if epoch.finished]
    uneven = [epoch for epoch in finished if len({each.batches for each in epoch.passes.values()}) > 1]
    if not finished:
        return Skipped(f"no pass of the {name} loader was recorded to its end on every rank", name)
    if not uneven:
        statement = f"every rank got as many batches in {count_of(len(finished), 'finished pass')}"
        return Verified(statement, name, len(finished), len(loader.epochs))
    if loader.phase != "train" or all(any(each.joined for each in epoch.passes.values()) for epoch in uneven):
        return Inapplicable(
            f"ranks may take unequal steps of the {name} loader: it evaluates, or is under `Join`", name
        )
    return Skipped(f"ranks got unequal numbers of {name} batches, and none was seen to be left waiting", name)


@rule
def uneven_steps(run: Run) -> Iterator[Outcome]:
    """One rank ran out of batches while another went on.

    ## What it checks

    In a loop that shares gradients or calls a collective at every step, all ranks must take the same number of steps.
    Otherwise the job hangs, or pairs one rank's step with another's next epoch.

    ## Usual causes

    - A stream's shards have different sizes, or a filter removes more on some ranks.
    - A packing sampler plans a different number of batches for each rank.

    ## How to fix it

    Pad or cut the ranks to one number of batches, stop after a fixed number of steps, or use `model.join()`.

    ## What it leaves alone

    Loops under `Join`; evaluation that communicates only at its end; loops that agree to stop, or feed dummy batches.
    """
    if run.gaps and run.world > 1:
        yield Skipped("the recording has gaps")
        return
    for loader in used_loaders(run):
        yield (outcome := _judge(run, loader))
        if isinstance(outcome, Finding):  # the ranks are out of step from here on
            return

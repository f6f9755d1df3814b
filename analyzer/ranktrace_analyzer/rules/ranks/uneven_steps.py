from collections.abc import Iterator

from ranktrace.format.events import Preflight
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.loaders.steps import updates
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.ranks.left_out import skipped_backward
from ranktrace_analyzer.rules.rule import rule


def _communicates_each_step(run: Run, epoch: Epoch, ahead: Pass) -> bool:
    if epoch.phase == "train" and ahead.synced:
        return True
    entered = run.with_rank(ahead.rank, "collectives").table("collectives", "pass_id", "batch")
    return entered.filter(rank=ahead.rank, pass_id=ahead.id)["batch"].n_unique() >= max(2, ahead.batches - 1)


def _made_up_for_it(run: Run, short: Pass, ahead: Pass) -> bool:
    """A loop may stop all ranks together, feed the short one dummy batches, or vary its micro-batches a step."""
    if ahead.calls <= short.calls and (ahead.calls or ahead.batches == short.batches + 1):
        return True
    if has_failed(run) or not all(process.ended for process in run.processes.values()):
        return False
    steps = run.collect(lambda calls: calls.group_by("rank").max(), "calls", "step")
    return steps["step"].n_unique() == 1


def _ran_out(run: Run, epoch: Epoch) -> Finding | None:
    members = epoch.passes.values()
    short = min((each for each in members if each.finished), key=lambda each: each.batches, default=None)
    ahead = max(members, key=lambda each: each.batches)
    if short is None or ahead.batches <= short.batches or any(each.joined for each in members):
        return None
    # Under `preflight` no step was taken on the last batches, so nothing shows what the loop would do there.
    is_untried = bool(run.all(Preflight)) and ahead.batches > ahead.called + 1
    if not _communicates_each_step(run, epoch, ahead) or (not is_untried and _made_up_for_it(run, short, ahead)):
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
        "warning" if is_untried else "error",
        ranks=groups[short.batches, True],
        dataset=epoch.loader.name,
        where=epoch.where,
        evidence=[Table(rows)],
        help="give every rank the same number of batches, or wrap the loop in `with model.join():`",
        follows=("empty-pack", "dataset-mismatch"),
    )


def _drifted(run: Run, epoch: Epoch) -> Finding | None:
    """An endless loop over a loader hides that one rank's epochs are longer than another's."""
    members, later = epoch.passes.values(), epoch.loader.epochs[epoch.number : epoch.number + 1]
    short, long = (pick(members, key=lambda each: each.batches) for pick in (min, max))
    # Shards of their own, and streams, turn when they will.
    if not later or not epoch.finished or epoch.length is None or len({each.info.length for each in members}) > 1:
        return None
    if epoch.phase != "train" or short.batches == long.batches or not _communicates_each_step(run, epoch, long):
        return None
    steps = updates(run, "step")
    following = later[0].passes.get(short.rank)
    turned = steps.filter(rank=short.rank, pass_id=following.id if following else -1)
    stayed = steps.filter(rank=long.rank, pass_id=long.id)
    if any(each.joined for each in members) or not len(turned) or not len(stayed):
        return None
    if (step := turned["step"][0]) > stayed["step"][-1]:
        return None
    ranks = [each.rank for each in members if each.batches == long.batches]
    return Finding(
        f"ranks drift into different epochs: {epoch.label} has {count_of(long.batches, 'batch')} on "
        f"{name_ranks(ranks)} and {short.batches:,} on rank {short.rank}, which is in the next from step {step} on",
        "warning",
        ranks=ranks,
        dataset=epoch.loader.name,
        where=epoch.where,
        help="cut the samples to whole global batches before they are dealt out to the ranks",
        follows=("empty-pack", "dataset-mismatch"),
    )


def _judge(run: Run, loader: Loader) -> Outcome:
    name, shared = loader.name, [epoch for epoch in loader.epochs if len(epoch.ranks) > 1]
    for epoch in loader.epochs if run.world > 1 else ():
        if finding := _drifted(run, epoch) or _ran_out(run, epoch) or skipped_backward(run, epoch):
            return finding
    if not shared:
        return Inapplicable(f"only one rank reads the {name} loader" if run.world > 1 else "the run has one rank", name)
    finished = [epoch for epoch in shared if epoch.finished]
    uneven = [epoch for epoch in finished if len({each.batches for each in epoch.passes.values()}) > 1]
    if not finished:
        return Skipped(f"no pass of the {name} loader was recorded to its end on every rank", name)
    backwards = ({each.backwards for each in epoch.passes.values() if each.synced} for epoch in finished)
    if not uneven and any(len(counts) > 1 for counts in backwards):
        return Skipped(f"ranks made unequal numbers of {name} backward passes, and none was left waiting", name)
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
    """One rank ran out of batches, left out a backward pass or turned to the next epoch, while another went on.

    ## What it checks

    In a loop that shares gradients or calls a collective at every step, all ranks must take the same number of steps.
    Otherwise the job hangs, or pairs one rank's step with another's next epoch. Under an endless loop over the loader
    nothing hangs, and ranks that share a dataset but drift into different epochs are a warning.

    ## Usual causes

    - A stream's shards have different sizes, or a filter removes more on some ranks.
    - A rank skips a batch that is empty or whose loss is NaN, and its peers do not.
    - A packing sampler plans a different number of batches for each rank.

    ## How to fix it

    Pad or cut the ranks to one number of batches, stop after a fixed number of steps, or use `model.join()`.

    ## What it leaves alone

    Loops under `Join`; evaluation that communicates only at its end; loops that agree to stop, or feed dummy batches.
    """
    if run.unrecorded and run.world > 1:
        yield Skipped("the recording has gaps")
        return
    for loader in used_loaders(run):
        yield (outcome := _judge(run, loader))
        if isinstance(outcome, Finding):  # the ranks are out of step from here on
            return

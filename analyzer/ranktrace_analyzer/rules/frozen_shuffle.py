import itertools
from collections.abc import Iterator

from ranktrace_analyzer.derived.epochs import Epoch, used_loaders
from ranktrace_analyzer.findings import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.run import Run
from ranktrace_analyzer.shards.claims import claims_of
from ranktrace_analyzer.shards.orders import same_order
from ranktrace_analyzer.shards.witnesses import first_samples
from ranktrace_analyzer.wording import count_of, name_numbers


def _are_successive(run: Run, earlier: Epoch, later: Epoch) -> bool:
    """Whether these are two epochs of one training, and not a trial run, a resume or another model's training."""
    one, other = earlier.first, later.first
    if one.models and other.models and not one.models & other.models or claims_of(run, later).resumed:
        return False
    return one.finished and (other.finished or other.batches > 1) or one.batches == other.batches > 1


@rule
def frozen_shuffle(run: Run) -> Iterator[Outcome]:
    """Shuffling was asked for, and every epoch has the same order.

    ## What it checks

    Successive training epochs of a shuffled loader must differ in order. It judges only when the epochs are long
    enough that chance is under one in a million.

    ## Usual causes

    - `sampler.set_epoch(epoch)` or `dataset.set_epoch(epoch)` is never called.
    - The random generator is seeded again at the start of each epoch.

    ## How to fix it

    Call `set_epoch(epoch)` before each epoch. With persistent workers, a stream needs its epoch in shared memory.

    ## What it leaves alone

    Evaluation; loaders that do not shuffle; a peek or a trial run; passes without gradients; a new model that is
    trained in the same order.
    """
    judged = False
    for loader in used_loaders(run):
        shuffled = [epoch for epoch in loader.epochs if epoch.phase == "train" and epoch.first.shuffles]
        pairs = [pair for pair in itertools.pairwise(shuffled) if _are_successive(run, *pair)]
        verdicts = [(pair, same_order(run, pair[0], run, pair[1])) for pair in pairs]
        if frozen := [pair for pair, same in verdicts if same]:
            earlier, later = frozen[0]
            rank, stuck = later.first.rank, earlier.first.setting("epoch")
            is_stuck = stuck is not None and stuck == later.first.setting("epoch")
            owner = "dataset" if later.first.info["stream"] else "sampler"
            yield Finding(
                f"{name_numbers('epoch', (each.number for pair in frozen for each in pair))} have the same order, "
                "though shuffling was asked for",
                severity="error" if is_stuck else "warning",
                ranks=later.ranks,
                dataset=loader.name,
                count=0,
                where=f"{loader.site}, {loader.name} loader, rank {rank}",
                evidence=[first_samples(run, {each.label: (each, rank) for each in (earlier, later)})],
                notes=[f"the {owner}'s epoch stayed at {stuck}"] if is_stuck else [],
                help=f"call `{owner}.set_epoch(epoch)` before each epoch, and seed only once",
                follows=("resume-replay",),
            )
        elif changed := sum(same is False for _, same in verdicts):
            yield Verified(f"the {loader.name} order changed at {count_of(changed, 'turn')} of the epoch")
        judged |= any(same is not None for _, same in verdicts)
    if not judged:
        yield Skipped("needs two shuffled training epochs of some length")

import dataclasses
import itertools
from collections.abc import Iterator

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, training_loaders, used_loaders
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.derived.samples.deliveries import has_indices
from ranktrace_analyzer.derived.samples.identity import across_epochs, doubt_about
from ranktrace_analyzer.derived.samples.orders import same_batches, same_order
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_numbers
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.samples.tables import first_samples, unmatchable


def _are_successive(run: Run, earlier: Epoch, later: Epoch) -> bool:
    """Whether these are two epochs of one training, and not a trial run, a resume or another model's training."""
    one, other = earlier.first, later.first
    if (one.models and other.models and not one.models & other.models) or sampling_of(run, later).resumed:
        return False
    if one.info.skipped:  # its start is not in the trace, so the orders differ anyway
        return False
    if one.finished:
        return other.finished or other.batches > 1
    return one.batches == other.batches > 1  # epochs of a fixed number of steps


def _is_cycled(run: Run, earlier: Epoch, later: Epoch) -> bool:
    """Whether it only started again to keep up with a longer loader, inside one epoch of that."""
    one, other = earlier.first, later.first
    longer = (each for loader in used_loaders(run) if loader is not earlier.loader for each in loader.epochs)
    return any(
        each.phase == "train" and each.first.first_step <= one.first_step < other.first_step <= each.first.last_step
        for each in longer
    )


def _is_meant_to_change(earlier: Epoch, later: Epoch) -> bool:
    """A sampler or a stream of the job's own is told the epoch so that it can shuffle, whatever it is called."""
    if earlier.first.shuffles and later.first.shuffles:
        return True
    told = [
        [layer.settings.get("epoch") for layer in each.first.info.chain if not layer.known] for each in (earlier, later)
    ]
    is_library = any(
        layer.package == "datasets" for layer in later.first.info.chain
    )  # trainers tell every one of those
    return told[0] != told[1] and not is_library and later.first.setting("shuffle") is None


def _finding(run: Run, frozen: list[tuple[Epoch, Epoch]]) -> Finding:
    earlier, later = frozen[0]
    streak = [earlier.ordinal]
    for one, other in frozen:
        if one.ordinal == streak[-1]:
            streak.append(other.ordinal)
    loader, rank, stuck = later.loader, later.first.rank, earlier.first.setting("epoch")
    is_stuck = stuck is not None and stuck == later.first.setting("epoch")
    owner = "dataset" if later.first.info.stream else "sampler"
    notes, help = [], "seed only once, and not at the start of each epoch"
    if is_stuck:
        notes, help = [f"the {owner}'s epoch stayed at {stuck}"], f"call `{owner}.set_epoch(epoch)` before each epoch"
    elif stuck is not None and later.first.info.stream and later.first.info.persistent:
        notes = ["the dataset's epoch advances, but persistent workers keep the copy that they got in the first epoch"]
        help = "keep the epoch in shared memory, such as a `multiprocessing.Value`, or set `persistent_workers=False`"
    elif stuck is not None:
        help = f"the {owner}'s epoch advances: see that its shuffle uses it"
    why = "shuffling was asked for" if later.first.shuffles else f"the {owner} is told each new epoch"
    if more := len(frozen) + 1 - len(streak):
        notes.append(f"the order repeats at {count_of(more, 'later change')} of epoch too")
    return Finding(
        f"{name_numbers('epoch', streak)} have the same order, though {why}",
        severity="error" if is_stuck else "warning",
        ranks=later.ranks,
        dataset=loader.name,
        count=0,
        where=f"{loader.site}, {loader.name} loader, rank {rank}",
        evidence=[first_samples(run, {each.label: (each, rank) for each in (earlier, later)})],
        notes=notes,
        help=help,
        follows=("resume-replay",),
    )


def _frozen_batches(run: Run, earlier: Epoch, later: Epoch) -> Finding | None:
    """Many samplers fix their batches by length on purpose, so this is never more than a note."""
    is_own = sampling_of(run, later).custom and has_indices(run, later)
    if not is_own or not _is_meant_to_change(earlier, later) or not same_batches(run, earlier, later):
        return None
    return Finding(
        f"{later.label} begins with batches of {earlier.label}, in another order: their samples are not mixed again",
        "note",
        ranks=later.ranks,
        dataset=later.loader.name,
        count=0,
        where=later.where,
        help="unless batches are fixed on purpose, shuffle the samples with the epoch's seed before batching them",
    )


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    name = loader.name
    pairs = [pair for pair in itertools.pairwise(loader.epochs) if _are_successive(run, *pair)]
    if not pairs:
        yield Inapplicable(f"the {name} loader has no two successive epochs", name)
        return
    verdicts = [(pair, same_order(run, pair[0], run, pair[1])) for pair in pairs]
    frozen = [pair for pair, same in verdicts if same]
    if frozen and not all(_is_meant_to_change(*pair) for pair in frozen):
        if sampling_of(run, loader.epochs[0]).custom:
            yield Skipped(f"the {name} order repeats, and nothing shows whether it was meant to be shuffled", name)
        else:
            yield Inapplicable(f"the {name} loader was not asked to shuffle", name)
        return
    if uncycled := [pair for pair in frozen if not _is_cycled(run, *pair)]:
        yield _finding(run, uncycled)
        return
    if frozen:
        cycled = ["it repeats only while it is cycled inside an epoch of a longer loader"]
        yield dataclasses.replace(_finding(run, frozen), severity="note", notes=cycled, help="")
    elif note := _frozen_batches(run, *pairs[0]):
        yield note
    identity = across_epochs(run, loader.epochs[0], run)
    if identity and (doubt := doubt_about(run, loader.epochs[0], identity)):
        yield unmatchable(run, loader, doubt)
    elif changed := sum(same is False for _, same in verdicts):
        yield Verified(f"the order changed at {count_of(changed, 'change')} of epoch", name, changed, len(pairs))
    elif identity is None:
        yield Skipped(NEEDS_VALUES, name)
    else:
        yield Skipped(f"the {name} epochs are so short that one order may come twice by chance", name)


@rule
def frozen_shuffle(run: Run) -> Iterator[Outcome]:
    """Shuffling was asked for, and every epoch has the same order.

    ## What it checks

    Successive training epochs of a shuffled loader must differ in order. A sampler or a stream of the job's own counts
    as shuffled if `set_epoch` advances its epoch. It judges only when the epochs are long enough that chance is under
    one in a million.

    ## Usual causes

    - `sampler.set_epoch(epoch)` or `dataset.set_epoch(epoch)` is never called.
    - The random generator is seeded again at the start of each epoch.

    ## How to fix it

    Call `set_epoch(epoch)` before each epoch. With persistent workers, a stream needs its epoch in shared memory.

    ## What it leaves alone

    Evaluation; loaders that do not shuffle; a peek or a trial run; passes without gradients; a new model that is
    trained in the same order. A short loader that is cycled inside an epoch of a longer one gets only a note.
    So does a sampler that only reorders the same batches, as many that batch by length do on purpose.
    """
    for loader in training_loaders(run):
        yield from _judge(run, loader)

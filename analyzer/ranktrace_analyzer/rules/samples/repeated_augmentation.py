from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace.format.events import RandomStates
from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass, training_loaders
from ranktrace_analyzer.derived.loaders.layout import layout_of
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Severity, Verified
from ranktrace_analyzer.findings.wording import count_of, name_numbers, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule

_GLOBAL = {"torch": "torch's generator", "numpy": "numpy's global generator", "random": "Python's `random`"}
_FROM_WORKER = "seed it in `worker_init_fn` from `torch.utils.data.get_worker_info().seed`, which changes each epoch"


class _Start(NamedTuple):
    epoch: Epoch
    rank: int
    worker: int


def _starts(run: Run) -> dict[tuple[str, int], list[_Start]]:
    """Who began fetching from each state of each generator that fetching moves."""
    found = defaultdict(list)
    for event in run.all(RandomStates):
        epoch = epoch_of_pass(run).get((event.rank, event.pass_id))
        # A stream's workers rightly share the state that shuffles its shards.
        if epoch and epoch.phase == "train" and not epoch.first.info.stream:
            for name, (state, moved) in event.generators.items():
                if moved:
                    found[name, state].append(_Start(epoch, event.rank, event.worker))
    return found


def _describe(run: Run, starts: list[_Start]) -> tuple[str, Severity, str] | None:
    first = starts[0]
    own = [start for start in starts if start.rank == first.rank]
    if len(workers := {start.worker for start in own if start.epoch is first.epoch}) > 1:
        return f"in {name_numbers('worker', workers)}, so they augment alike", "warning", _FROM_WORKER
    # A peek, a resume and another model's training may each begin from the same seed.
    models = first.epoch.passes[first.rank].models
    epochs = {
        start.epoch.ordinal
        for start in own
        if start.epoch.loader is first.epoch.loader
        and start.epoch.passes[first.rank].models == models
        and (start.epoch.first.batches > 1 or start.epoch.finished)
        and not sampling_of(run, start.epoch).resumed
    }
    if len(epochs) > 1:
        help = _FROM_WORKER if first.worker >= 0 else "seed once, before the first epoch"
        return f"in {name_numbers('epoch', epochs)}, so they repeat one sequence of augmentations", "warning", help
    ranks = {start.rank for start in starts}
    if len(layout_of(run, first.epoch).groups(sorted(ranks))) > 1:
        return f"on {name_ranks(ranks)}", "note", "for independent augmentation, add the data-parallel rank to the seed"
    return None


@rule
def repeated_augmentation(run: Run) -> Iterator[Outcome]:
    """Loader workers or epochs draw the same random numbers.

    ## What it checks

    A random generator that fetching moves must start from a different state in each worker and each epoch. The rule
    sees the global generators of torch, numpy and Python, and those that a dataset, its transforms, their classes
    or their modules hold. One state on several ranks is common and mild, so it is a note.

    ## Usual causes

    - The dataset holds its own generator, and each worker gets a copy of it.
    - `worker_init_fn` seeds with a constant, or with the worker's id alone.

    ## How to fix it

    Seed from `torch.utils.data.get_worker_info().seed`, or draw from torch's global generator.

    ## What it leaves alone

    Generators that fetching never moves; evaluation; streams, whose workers must shuffle their shards alike.
    """
    starts = _starts(run)
    findings: dict[tuple[str, str, str], Finding] = {}
    for (name, _), own in starts.items():
        if described := _describe(run, own):
            says, severity, help = described
            loader = own[0].epoch.loader
            message = f"{_GLOBAL.get(name, f'`{name}`')} starts from one state {says}"
            new = Finding(message, severity, dataset=loader.name, where=own[0].epoch.where, help=help)
            finding = findings.setdefault((loader.name, name if severity != "note" else "", severity), new)
            finding.ranks = sorted({*finding.ranks, *(start.rank for start in own)})
    yield from findings.values()
    for loader in training_loaders(run):
        own = [start for each in starts.values() for start in each if start.epoch.loader is loader]
        fetchers = {(start.epoch, start.rank, start.worker) for start in own}
        if not own:
            yield Inapplicable(f"fetching by index moved no random generator of the {loader.name} loader", loader.name)
        elif len(fetchers) == len({start.rank for start in own}):
            yield Inapplicable(f"each rank read the {loader.name} loader once, in one process", loader.name)
        else:
            statement = f"{count_of(len(own), 'random state')} began a fetch, none in two workers or whole epochs"
            yield Verified(statement, loader.name, len(own), len(own))

"""What an epoch's samplers say that they do. Rules use it to tell intent from accident, and to name causes."""

import re
from dataclasses import dataclass

from ranktrace.format.events import PassBegan, RandomStates, SamplerLayer, StateLoaded
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.layout import CLAIMED_RANK, layout_of
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.reading.attempts import CLAIMED_WORLD
from ranktrace_analyzer.reading.run import Run, derived

# A name only lowers a severity, and only where the deliveries show repeats.
_REPEATS = re.compile(r"[Rr]epe(at|tition)|^RA(Sampler)?$")
_REWEIGHTS = re.compile(r"Weighted|[Bb]alanced")


@dataclass(frozen=True)
class Sampling:
    sampler: str  # the class that decides the samples
    splits: int  # how many layers each split the data among ranks
    custom: bool  # a layer is the job's own, so its intent is not known
    named_for_repeats: bool  # only its name suggests that it repeats samples on purpose
    replaces: bool
    repeats: bool  # it hands each sample out several times on purpose
    subsamples: bool  # it reads only some of the dataset on purpose
    resumed: bool  # it began partway through
    drops_last: bool
    padding_budget: int
    drop_budget: int


def _splits(layer: SamplerLayer) -> bool:
    return any(layer.settings.get(name, 0) > 1 for name in CLAIMED_WORLD)


def _subsamples(each: Pass) -> bool:
    if each.setting("listed") is not None:
        return each.setting("listed") < (each.info.length or 0)
    for layer in each.info.chain:
        settings = layer.settings
        if "num_samples" in settings:
            world = next((settings[name] for name in CLAIMED_WORLD if name in settings), 1)
            stated = settings.get("sized_on", each.info.length) if world > 1 else each.info.length
            return (settings["num_samples"] + 1) * world <= (stated or 0)
    return False


def _is_resumed(run: Run, each: Pass) -> bool:
    if each.info.skipped or each.setting("skip_batches"):
        return True
    # A sampler of the job's own may have been told where to go on: this is the first pass since state was loaded.
    restores = [event.time for event in run.processes[each.rank].all(StateLoaded)]
    if each.phase != "train" or not (before := [time for time in restores if time <= each.info.time]):
        return False
    others = run.processes[each.rank].all(PassBegan)
    return not any(before[-1] <= other.time < each.info.time and other.site == each.info.site for other in others)


@derived
def sampling_of(run: Run, epoch: Epoch) -> Sampling:
    first, members = epoch.first, epoch.passes.values()
    chain = first.info.chain
    names = [name for layer in chain for name in (layer.kind, *layer.bases)]
    settings = [pair for layer in chain for pair in layer.settings.items()]
    own = [layer.kind for layer in chain if not layer.known]
    splitting = [layer.kind for layer in chain if _splits(layer)]
    splits = len(splitting) or int(first.info.source == "dispatch")

    replicas, batch = layout_of(run, epoch).replicas, max(each.largest_batch for each in members)
    whole_step = replicas * max(batch, first.info.batch_size or 1) - 1
    only_torch = not own and all(layer.package == "torch" for layer in chain) and first.info.source == "loader"
    dropping = [layer.kind for layer in chain if layer.settings.get("drop_last")]
    drops_last = bool(dropping or first.info.drop_last)
    trims_only = only_torch and dropping == ["DistributedSampler"]
    padding_budget = whole_step
    if only_torch and not first.setting("listed"):
        padding_budget = replicas - 1 if splits else 0
    drop_budget = whole_step if drops_last else 0
    return Sampling(
        sampler=next(iter(own or splitting or [layer.kind for layer in chain[::-1]]), "the loader"),
        splits=splits,
        custom=bool(own),
        named_for_repeats=any(map(_REWEIGHTS.search, names)) or any(map(_REPEATS.search, own)),
        replaces=bool(first.setting("replacement")),
        repeats=any(_REPEATS.search(name) and value > 1 for name, value in settings),
        subsamples=any(map(_subsamples, members)),
        resumed=any(_is_resumed(run, each) for each in members),
        drops_last=drops_last,
        padding_budget=padding_budget,
        drop_budget=replicas - 1 if trims_only else drop_budget,
    )


def claimed_ranks(epoch: Epoch, ranks: list[int]) -> list[int | None]:
    return [epoch.passes[rank].setting(*CLAIMED_RANK) for rank in ranks]


@derived
def _moving_passes(run: Run) -> set[tuple[int, int]]:
    events = run.all(RandomStates)
    return {(each.rank, each.pass_id) for each in events if any(moved for _, moved in each.generators.values())}


def draws_random_numbers(run: Run, epoch: Epoch) -> bool:
    """Whether fetching is random, so that one sample may have many contents."""
    return any((rank, each.id) in _moving_passes(run) for rank, each in epoch.passes.items())

"""Joins the ranks' passes into epochs, and the epochs into loaders."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ranktrace.format.events import Event, Raised
from ranktrace_analyzer.derived.loaders.passes import Pass, Phase, passes
from ranktrace_analyzer.reading.run import Run, derived

_PHASES: tuple[Phase, ...] = ("train", "evaluate", "unused")
_NAMES = {"train": "train", "evaluate": "eval", "unused": "unused"}


@dataclass(eq=False)
class Loader:
    """The epochs over one dataset, in one phase."""

    name: str  # `train`, `eval`, `eval 2`; findings give it as their dataset
    phase: Phase
    site: str
    epochs: list[Epoch] = field(default_factory=list)

    @property
    def first(self) -> Pass:
        return self.epochs[0].first

    @property
    def batches(self) -> int:
        return sum(each.batches for epoch in self.epochs for each in epoch.passes.values())


@dataclass(eq=False)
class Epoch:
    """One pass on each rank that took part."""

    passes: dict[int, Pass]
    phase: Phase
    finished: bool  # every rank that may have taken part is in the trace, and ran to the end
    loader: Loader = field(init=False)
    number: int = 0  # from 1, within its loader

    @property
    def first(self) -> Pass:
        return next(iter(self.passes.values()))

    @property
    def ranks(self) -> list[int]:
        return list(self.passes)

    @property
    def length(self) -> int | None:
        """The length of the loader's dataset; None for a stream."""
        return self.first.info.length

    @property
    def ordinal(self) -> int:
        """Its number in the whole run, of which a window holds only some epochs."""
        return self.number + self.loader.first.info.epochs_before

    @property
    def label(self) -> str:
        return f"{'epoch' if self.phase == 'train' else 'pass'} {self.ordinal}"

    @property
    def where(self) -> str:
        return f"{self.loader.site}, {self.loader.name} loader, {self.label}"


def _line(each: Pass) -> Hashable:
    info = each.info
    return info.site, info.source, () if info.source == "dispatch" else tuple(layer.kind for layer in info.chain)


def _alike(found: list[Pass]) -> list[dict[int, list[Pass]]]:
    """Passes that may belong together, by rank. A line that gives one rank several kinds of dataset is split."""
    kinds = {each: tuple(root.kind for root in each.info.roots) for each in found}
    by_line: dict[Hashable, set[tuple[int, tuple[str, ...]]]] = defaultdict(set)
    for each in found:
        by_line[_line(each)].add((each.rank, kinds[each]))
    mixed = {line for line, own in by_line.items() if len(own) > len({rank for rank, _ in own})}
    groups: dict[Hashable, dict[int, list[Pass]]] = defaultdict(lambda: defaultdict(list))
    for each in found:
        groups[_line(each), kinds[each] if _line(each) in mixed else ()][each.rank].append(each)
    return list(groups.values())


def _judged_passes(run: Run) -> list[Pass]:
    """Leaves out passes that only feed a dispatcher, and model calls made before a training loader existed."""
    found = [each for each in passes(run).values() if not each.info.feeds]
    if any(each.info.source != "model" and each.phase == "train" for each in found):
        return [each for each in found if each.info.source != "model"]
    return found


def _align(by_rank: dict[int, list[Pass]]) -> list[dict[int, Pass]]:
    """The nth pass of one rank goes with the nth of another. If their counts differ, each phase is counted apart."""
    even = len({len(own) for own in by_rank.values()}) == 1
    trains = any(each.phase == "train" for own in by_rank.values() for each in own)
    joined: dict[Hashable, dict[int, Pass]] = defaultdict(dict)
    for rank, own in by_rank.items():
        counts: dict[Hashable, int] = {}
        for each in own:
            # A rank may have died, or got nothing, before its first model call.
            never_began = each.phase == "unused" and trains and (each is own[-1] and each.batches <= 1)
            phase = None if even else each.phase
            if never_began and not even:
                phase = "train"
            counts[phase] = counts.get(phase, each.info.epochs_before) + 1
            joined[phase, counts[phase]][rank] = each
    return list(joined.values())


def _is_finished(run: Run, members: dict[int, Pass]) -> bool:
    if run.missing_ranks or not all(each.finished for each in members.values()):
        return False
    # A rank that died or was cut off may have been about to join.
    failed = {event.rank for event in run.all(Raised) if event.how != "fetch"}
    return all(process.ended and rank not in failed for rank, process in run.processes.items() if rank not in members)


@derived
def epochs(run: Run) -> list[Epoch]:
    """In the order in which they began."""
    found = [
        Epoch(members, min((each.phase for each in members.values()), key=_PHASES.index), _is_finished(run, members))
        for by_rank in _alike(_judged_passes(run))
        for members in _align(by_rank)
    ]
    found.sort(key=lambda epoch: (epoch.first.info.time, epoch.first.id))
    named: dict[Hashable, Loader] = {}
    counts: Counter[str] = Counter()
    for epoch in found:
        first = epoch.first
        # A training set may be built afresh for each epoch, but two evaluation sets often share a line and a size.
        dataset = first.info.length if epoch.phase == "train" else (first.roots, first.info.view)
        key = (first.info.site, epoch.phase, dataset)
        if key not in named:
            name = _NAMES[epoch.phase]
            counts[name] += 1
            named[key] = Loader(name if counts[name] == 1 else f"{name} {counts[name]}", epoch.phase, key[0])
        epoch.loader = named[key]
        epoch.loader.epochs.append(epoch)
        epoch.number = len(epoch.loader.epochs)
    return found


@derived
def loaders(run: Run) -> list[Loader]:
    return list(dict.fromkeys(epoch.loader for epoch in epochs(run)))


def used_loaders(run: Run) -> list[Loader]:
    """Those that trained or were evaluated."""
    return [loader for loader in loaders(run) if loader.phase != "unused"]


@derived
def epoch_of_pass(run: Run) -> dict[tuple[int, int], Epoch]:
    """By rank and pass id. A pass that feeds a dispatcher is in no epoch."""
    return {(rank, each.id): epoch for epoch in epochs(run) for rank, each in epoch.passes.items()}


def training_loaders(run: Run) -> list[Loader]:
    return [loader for loader in loaders(run) if loader.phase == "train"]


def pass_keys(loader: Loader) -> set[tuple[int, int]]:
    """The rank and id of each of its passes."""
    return {(rank, each.id) for epoch in loader.epochs for rank, each in epoch.passes.items()}


def events_of[Kind: Event](run: Run, loader: Loader, kind: type[Kind]) -> list[Kind]:
    """Of a kind of event that names a `pass_id`."""
    own = pass_keys(loader)
    return [event for event in run.all(kind) if (event.rank, vars(event)["pass_id"]) in own]

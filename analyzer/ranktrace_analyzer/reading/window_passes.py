"""The passes that lie in a window, each with what the rules must know of those before it."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from ranktrace.format.events import PassBegan, StateLoaded
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.window_rows import WindowRows


def _line(each: PassBegan) -> Hashable:
    return each.site, each.source, tuple(layer.kind for layer in each.chain)


def _loader(each: PassBegan, trains: bool) -> Hashable:
    """What the epochs of one loader share. A training set may be built afresh for each."""
    return _line(each), trains, each.length if trains else (tuple(each.roots), each.view)


def _were_stepped_in(passes: list[PassBegan]) -> set[int]:
    """Those whose line began its next pass in another step. The others were a peek, or an evaluation."""
    found, following = set(), dict[Hashable, int]()
    for each in reversed(passes):
        key = _loader(each, trains=True)
        if each.phase != "evaluate" and following.get(key) != each.step:
            found.add(each.id)
        following[key] = each.step
    return found


def _epochs_before(passes: list[PassBegan], kept: list[PassBegan], trained: set[int]) -> dict[int, int]:
    """By pass. The rows of the earlier ones are not read, so their events must tell which trained."""
    stepped_in, training = _were_stepped_in(passes), {_loader(each, True) for each in kept if each.id in trained}
    waiting: dict[Hashable, list[int]] = defaultdict(list)
    for each in kept:
        waiting[_loader(each, each.id in trained)].append(each.id)
    counts, found = Counter[Hashable](), dict[int, int]()
    own_loaders = {pass_id: loader for loader, own in waiting.items() for pass_id in own}
    for each in passes:
        if (loader := own_loaders.get(each.id)) is not None:
            found |= dict.fromkeys(waiting.pop(loader, ()), counts[loader])
        else:
            counts[_loader(each, each.id in stepped_in and _loader(each, True) in training)] += 1
    return found


def passes_in(passes: list[PassBegan], rows: WindowRows) -> list[PassBegan]:
    """One whose first batches lie before the window is said to have `skipped` them.

    One step cannot show that a pass goes on from step to step, so its `phase` says that.
    """
    firsts = rows.first_batches()
    are_inside = rows.holds_times(each.time for each in passes)
    kept = [
        each
        for each, is_inside in zip(passes, are_inside)
        if each.id in firsts or (each.step in rows.steps and each.id not in rows.near_passes and is_inside)
    ]
    before = _epochs_before(passes, kept, rows.trained_passes | rows.stepped_passes)
    return [
        changed(
            each,
            epochs_before=before[each.id],
            skipped=each.skipped + firsts.get(each.id, 0),
            phase="stepped" if each.id in rows.stepped_passes and each.phase in (None, "train") else each.phase,
        )
        for each in kept
    ]


def restores_before(restores: list[StateLoaded], passes: list[PassBegan], training: set[int]) -> list[StateLoaded]:
    """Those after which one of these training passes was the first of its line."""

    def is_needed(restore: StateLoaded) -> bool:
        firsts = {each.site: each.id for each in reversed(passes) if each.time >= restore.time}
        return not training.isdisjoint(firsts.values())

    return list(filter(is_needed, restores))


def _marks(passes: list[PassBegan], kept: list[PassBegan]) -> dict[int, tuple[Hashable, Hashable]]:
    """Two ways to know a pass on another rank: by the step in which it began, and by its turn on its line."""
    counts, turns = Counter[Hashable](), {}
    for each in passes:
        counts[_line(each)] += 1
        turns[each.id] = counts[_line(each)]
    return {each.id: ((_line(each), "step", each.step), (_line(each), "turn", turns[each.id])) for each in kept}


def unshared_passes(every_pass: list[list[PassBegan]], in_window: list[list[PassBegan]]) -> list[set[int]]:
    """For each rank, those of its passes in the window that another rank made outside it.

    Ranks count their own steps, and under `Join` the counts drift apart.
    """
    makers = Counter(line for passes in every_pass for line in set(map(_line, passes)))
    marks = list(map(_marks, every_pass, in_window))
    holders = Counter(mark for own in marks for mark in set().union(*own.values()))
    return [
        {each.id for each in kept if all(holders[mark] < makers[_line(each)] for mark in own[each.id])}
        for kept, own in zip(in_window, marks)
    ]

"""Pairs each resumed epoch with the checkpoints that it may have come from."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from ranktrace.format.events import StateLoaded, StateSaved
from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass, epochs
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.reading.run import Run, derived


@dataclass(frozen=True)
class Checkpoint:
    run: Run
    epoch: Epoch
    batches: int  # of that epoch, that each rank had been given
    step: int
    time: float
    files: frozenset[int]
    is_guessed: bool = False  # `batches` counts those that were read, and a prefetcher reads one ahead

    @property
    def ends_epoch(self) -> bool:
        return self.epoch.first.finished and self.batches >= self.epoch.first.batches


@derived
def checkpoints(run: Run) -> list[Checkpoint]:
    """A save during or after an evaluation belongs to the training batch before it."""
    training = {
        (rank, each.id) for epoch in epochs(run) if epoch.phase == "train" for rank, each in epoch.passes.items()
    }
    grouped: dict[tuple[Epoch, int], list[StateSaved]] = {}
    for event in run.all(StateSaved):
        rank, (pass_id, batch) = event.rank, event.place
        if (rank, pass_id) not in training:
            own = [number for holder, number in training if holder == rank]
            calls = run.with_rank(rank, "calls").table("calls", "pass_id", "batch", "time")
            calls = calls.filter(pl.col("time") <= event.time, rank=rank)
            if not len(calls := calls.filter(pl.col("pass_id").is_in(own))):
                continue
            pass_id, batch = calls["pass_id"][-1], calls["batch"][-1]
        grouped.setdefault((epoch_of_pass(run)[rank, pass_id], batch + 1), []).append(event)
    found = [
        Checkpoint(run, epoch, batches, first.step, first.time, frozenset(each.file for each in events), first.guessed)
        for (epoch, batches), events in grouped.items()
        for first in events[:1]
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.time)


def thrown_away(run: Run, each: Pass) -> int:
    """How many batches at the start of a pass were read and never used."""
    calls = run.with_rank(each.rank, "calls").table("calls", "pass_id", "batch", "matched")
    calls = calls.filter(rank=each.rank, pass_id=each.id)
    if not len(calls):
        return 0
    # A call on what was computed from a batch is credited to the latest, which under prefetching is a later one.
    return calls["batch"][0] if calls["matched"][0] else max(0, min(calls["batch"][0], each.batches - len(calls)))


def _candidates(run: Run, epoch: Epoch, restores: list[StateLoaded], is_first: bool) -> list[Checkpoint]:
    began = epoch.first.info.time
    own = [each for each in checkpoints(run) if each.time < min((event.time for event in restores), default=began)]
    known = [*(each for earlier in run.earlier for each in checkpoints(earlier)), *own]
    known = [each for each in known if each.epoch.length == epoch.length]
    files = {event.file for event in restores} - {0}
    if by_file := [each for each in known if each.files & files]:
        return by_file[-1:]
    step = epoch.first.first_step
    if step > 1 and (by_step := [each for each in known if each.run is not run and each.step == step]):
        return by_step[-1:]
    if any(event.loader for event in restores) and own:
        return own
    is_restart = run.earlier and run.earlier[-1].statuses.keys() & run.statuses.keys()
    return (
        [each for each in known if each.run is run.earlier[-1]]
        if is_first and (run.named_earlier or is_restart)
        else []
    )


def _takes_over(epoch: Epoch, previous: Epoch) -> bool:
    is_new_object = previous.first.info.loader != epoch.first.info.loader
    return is_new_object and previous.loader is epoch.loader and not previous.first.finished


def _resumes(run: Run) -> Iterator[tuple[Epoch, list[Checkpoint]]]:
    training = [epoch for epoch in epochs(run) if epoch.phase == "train"]
    saved_loaders = {(each.rank, each.place[0]) for each in run.all(StateSaved) if each.loader}
    for previous, epoch in zip([None, *training], training):
        first = epoch.first
        since = previous.first.info.time if previous else float("-inf")
        restores = [each for each in run.processes[first.rank].all(StateLoaded) if since < each.time <= first.info.time]
        if restores or (previous is None and run.named_earlier):
            found = _candidates(run, epoch, restores, previous is None)
            # Weights alone, from a training that went on to its end, are a best model or a warm start.
            is_warm_start = all(each.only_weights for each in restores) and not run.named_earlier
            if not (is_warm_start and found and all(each.epoch.finished for each in found)):
                yield epoch, found
        elif previous and (previous.first.rank, previous.first.id) in saved_loaders and _takes_over(epoch, previous):
            # A loader's state was saved, and its successor goes on without it.
            yield epoch, [each for each in checkpoints(run) if each.epoch is previous][-1:]


@derived
def find_resumes(run: Run) -> list[tuple[Epoch, list[Checkpoint]]]:
    """Each training epoch that follows a restore. With several checkpoints, any of them may be the one."""
    return list(_resumes(run))

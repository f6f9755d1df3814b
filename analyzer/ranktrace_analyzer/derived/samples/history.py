"""One account of an epoch that restarts have cut into pieces: what was trained in all of them, and then kept."""

from dataclasses import dataclass

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.samples.identity import BY_INDEX, Identity, across_epochs, keyed
from ranktrace_analyzer.derived.samples.resumes import Checkpoint, find_resumes, thrown_away
from ranktrace_analyzer.reading.run import Run, derived


@derived
def _continued(run: Run) -> dict[Epoch, Checkpoint]:
    """The epochs that go on from one known checkpoint, in the middle of another."""
    return {epoch: found[0] for epoch, found in find_resumes(run) if len(found) == 1 and not found[0].ends_epoch}


def chain_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    """It, after the earlier checkpoints of its epoch from which training went on."""
    chain = [checkpoint]
    while earlier := _continued(chain[0].run).get(chain[0].epoch):
        chain.insert(0, earlier)
    return chain


def kept_deliveries(chain: list[Checkpoint], identity: Identity, *columns: str) -> pl.DataFrame:
    """What was trained on up to the last checkpoint, on one rank of each replica."""
    frames = []
    for each in chain:
        first = 0 if each is chain[0] else thrown_away(each.run, each.epoch.first)
        own = keyed(each.run, each.epoch, identity, *dict.fromkeys(["batch", *columns]))
        is_counted = pl.col("rank").is_in(one_rank_a_replica(each.run, each.epoch))
        frames.append(own.filter(is_counted, pl.col("batch").is_between(first, each.batches, "left")))
    return pl.concat(frames)


@dataclass(frozen=True)
class Account:
    chain: list[Checkpoint]
    trained: int  # distinct samples
    length: int
    twice: list[int]  # root indices
    never: list[int]  # positions that the whole epoch left out; empty until it has finished
    is_finished: bool


def _account(run: Run, epoch: Epoch, checkpoint: Checkpoint) -> Account | None:
    chain = chain_of(checkpoint)
    if not epoch.length or any(across_epochs(each.run, each.epoch, run) is not BY_INDEX for each in chain):
        return None
    last = Checkpoint(run, epoch, 2**31 - 1, 0, 0.0, frozenset())
    kept = kept_deliveries([*chain, last], BY_INDEX, "sample", "position")
    twice = kept.filter(pl.col("key").is_duplicated())["sample"].unique().sort()
    unread = pl.int_range(epoch.length if epoch.finished else 0, eager=True)
    never = unread.filter(~unread.is_in(kept["position"].implode()))
    return Account(chain, kept["key"].n_unique(), epoch.length, twice.to_list(), never.to_list(), epoch.finished)


@derived
def accounts(run: Run) -> list[tuple[Epoch, Account]]:
    """Of each epoch with indices that a restart cut, in this run or in those that it goes on from. Oldest first."""
    found: list[tuple[Epoch, Account]] = []
    told: set[Epoch] = set()
    for each in reversed(lineage_of(run)):
        for epoch, checkpoint in reversed(_continued(each).items()):
            if epoch not in told and (account := _account(each, epoch, checkpoint)):
                found.insert(0, (epoch, account))
                told.update(piece.epoch for piece in account.chain)
    return found


def resumed_from(run: Run) -> Checkpoint | None:
    """The checkpoint of an earlier process that it began with."""
    firsts = (found[0] for _, found in find_resumes(run) if len(found) == 1 and found[0].run is not run)
    return next(firsts, None) if run.earlier else None


def lineage_of(run: Run) -> list[Run]:
    """It, after the runs whose training it goes on from."""
    runs = [run]
    while checkpoint := resumed_from(runs[0]):
        runs.insert(0, checkpoint.run)
    return runs

"""Runs that are long enough to be cut anywhere, with all that a cut could tear apart."""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import RANKS, Learner, Points, folder, gather, main, point, scenario, sharded
from torch.utils.data import DataLoader, IterableDataset, Sampler


def read_ahead(loader, batches):
    waiting = []
    for batch in loader:
        waiting.append(batch)
        if len(waiting) > batches:
            yield waiting.pop(0)
    yield from waiting


@torch.no_grad()
def evaluate(learner, loader, rank, keeps_padding=False):
    model = learner.model.module
    scores = torch.stack(gather(torch.cat([model(x) for x, _ in loader])), 1).flatten(0, 1)
    if rank == 0:
        torch.save(scores if keeps_padding else scores[: len(loader.dataset)], folder() / "scores.pt")


@scenario
def busy(rank):
    """Four epochs of 6 steps, with accumulation, read-ahead, logging, a peek, and an evaluation every 5 steps."""
    learner, loader = Learner(), sharded(Points(range(144)))
    held_out, step = sharded(Points(range(200, 220)), shuffle=False), 0
    if rank == 0:
        next(iter(loader))
    for epoch in range(4):
        loader.sampler.set_epoch(epoch)
        for number, (x, y) in enumerate(read_ahead(loader, 3), 1):
            loss = F.cross_entropy(learner.model(x), y)
            (loss / 2).backward()
            if number % 2 == 0:
                learner.optimizer.step()
                learner.optimizer.zero_grad()
                dist.all_reduce(loss.detach())
                if (step := step + 1) % 5 == 0:
                    evaluate(learner, held_out, rank)


@scenario
def steps_drift_apart(rank):
    """Under `Join` each rank counts its own steps, so they are in different epochs and calls at one number."""
    learner = Learner()
    loader = DataLoader(Points(range(100 * rank, 100 * rank + 12 + 8 * rank)), 4, shuffle=True)
    held_out = sharded(Points(range(500, 520)), shuffle=False)
    for epoch in range(4):
        with learner.model.join():
            learner.fit(loader, 1)
        dist.all_reduce(torch.ones(1 + epoch))
        evaluate(learner, held_out, rank)


def dealt_anew(count, rank):
    for seed in itertools.count():
        yield from torch.randperm(count, generator=torch.Generator().manual_seed(seed))[rank::RANKS].tolist()


class Endless(Sampler):
    def __init__(self, rank):
        self.rank, self.num_replicas = rank, RANKS

    def __iter__(self):
        return dealt_anew(96, self.rank)


class Looping(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return (point(8 * shard + at) for shard in dealt_anew(12, self.rank) for at in range(8))


@scenario
def round_after_round(rank):
    """A sampler and a stream that never end. A window across two rounds holds samples on two ranks."""
    learner = Learner()
    by_index = DataLoader(Points(range(96)), 4, sampler=Endless(rank))
    stream = DataLoader(Looping(rank), 4)
    for loader in (by_index, stream):
        for x, y in itertools.islice(loader, 20):
            learner.step(x, y)


@scenario
def faults_in_turn(rank):
    """Epochs of 8 steps. The second has a seed for each rank, and the fourth the order of the third.

    The evaluation that follows it, in step 33, keeps its padding.
    """
    learner, loader = Learner(), sharded(Points(range(96)))
    held_out = sharded(Points(range(200, 220)), shuffle=False)
    for epoch, order in enumerate([0, 1, 2, 2, 4]):
        loader.sampler.seed = 100 * rank * (epoch == 1)
        loader.sampler.set_epoch(order)
        for x, y in loader:
            learner.step(x, y)
        evaluate(learner, held_out, rank, keeps_padding=epoch == 3)


if __name__ == "__main__":
    main()

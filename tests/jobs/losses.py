"""What happens after the batch: losses, their weights, contrastive targets, and backward passes that are left out."""

import itertools

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from common import FEATURES, RANKS, Learner, Points, gather, main, point, scenario, sharded
from torch import nn
from torch.utils.data import DataLoader


@scenario
def missing_value(rank):
    data = list(map(point, range(48)))
    data[29][0][3] = torch.nan
    Learner().fit(sharded(data), epochs=1)


def train_with(factor):
    """Each rank sums its losses, and divides by the samples of all."""
    learner = Learner()
    for x, y in sharded(Points(range(48))):
        (F.cross_entropy(learner.model(x), y, reduction="sum") / (4 * RANKS) * factor).backward()
        learner.optimizer.step()
        learner.optimizer.zero_grad()


@scenario
def divided_by_ranks_twice(rank):
    train_with(1)


@scenario
def divided_by_ranks_once(rank):
    train_with(RANKS)


def contrast(loss_of):
    """A two-tower model, whose embeddings are normalised after the gather."""
    data = [(point(n)[0], point(n + 100)[0]) for n in range(48)]
    learner = Learner(nn.parallel.DistributedDataParallel(nn.Linear(FEATURES, 16)))
    for questions, passages in sharded(data):
        loss_of(*learner.model(torch.cat([questions, passages])).chunk(2)).backward()
        learner.optimizer.step()
        learner.optimizer.zero_grad()


def scores_of(questions, parts):
    return F.normalize(questions) @ F.normalize(torch.cat(parts)).T * 20


@scenario
def targets_without_offset(rank):
    contrast(lambda q, p: F.cross_entropy(scores_of(q, torch.distributed.nn.all_gather(p)), torch.arange(4)))


@scenario
def targets_with_offset(rank):
    contrast(lambda q, p: F.cross_entropy(scores_of(q, torch.distributed.nn.all_gather(p)), torch.arange(4) + 4 * rank))


@scenario
def own_embeddings_first(rank):
    def loss_of(questions, passages):
        others = [part for sender, part in enumerate(gather(passages)) if sender != rank]
        return F.cross_entropy(scores_of(questions, [passages, *others]), torch.arange(4))

    contrast(loss_of)


@scenario
def global_contrast(rank):
    def loss_of(*towers):
        questions, passages = map(torch.distributed.nn.all_gather, towers)
        return F.cross_entropy(scores_of(torch.cat(questions), passages), torch.arange(4 * RANKS))

    contrast(loss_of)


@scenario
def positives_masked(rank):
    def loss_of(questions, passages):
        # Meant for each row's false negative on the next rank, which on rank 1 is its own positive.
        hidden = F.one_hot(torch.arange(4) + 4, 4 * RANKS).bool()
        scores = scores_of(questions, torch.distributed.nn.all_gather(passages))
        return F.cross_entropy(scores.masked_fill(hidden, -1e9), torch.arange(4) + 4 * rank)

    contrast(loss_of)


def skipping(agrees):
    """Sample 13 is unusable."""
    learner = Learner()
    for x, y in sharded(Points(range(24)), batch_size=1, shuffle=False):
        is_usable = torch.tensor(int(not torch.equal(x[0], point(13)[0])))
        if agrees:
            dist.all_reduce(is_usable, dist.ReduceOp.MIN)
        if is_usable:
            learner.step(x, y)


@scenario(timeout=3)
def backward_left_out(rank):
    skipping(agrees=False)
    dist.monitored_barrier()


@scenario
def backward_left_out_by_all(rank):
    skipping(agrees=True)


class Dealt:
    """Deals a shuffled epoch of 50 samples out to the ranks, and drops each rank's short batch."""

    def __init__(self, rank, kept, seeds):
        self.rank, self.kept, self.seeds = rank, kept, seeds

    def __iter__(self):
        order = torch.randperm(50, generator=torch.Generator().manual_seed(next(self.seeds)))
        own = order[: self.kept][self.rank :: RANKS].tolist()
        return iter(own[start : start + 2] for start in range(0, len(own) - 1, 2))


def cycling(rank, kept, seeds):
    learner, loader = Learner(), DataLoader(Points(range(50)), batch_sampler=Dealt(rank, kept, seeds))
    for x, y in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 26):
        learner.step(x, y)


@scenario
def epochs_drift(rank):
    cycling(rank, 46, itertools.count())


@scenario
def shuffled_tail(rank):
    cycling(rank, 48, itertools.count())


@scenario
def same_tail_every_epoch(rank):
    cycling(rank, 48, itertools.repeat(0))


if __name__ == "__main__":
    main()

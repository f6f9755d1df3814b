"""Ranks that share their batches, with nothing but what they do to show it."""

import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import RANKS, Learner, Points, main, scenario, sharded
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

WIDTH, WORDS = 12, 40


def sentences(count=24):
    rows = torch.randint(WORDS, (count, WIDTH + 1), generator=torch.Generator().manual_seed(5))
    return [{"tokens": row[:-1], "targets": row[1:]} for row in rows]


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, 6), nn.Linear(6, WORDS))


def train_on_parts(loader, part):
    model = nn.parallel.DistributedDataParallel(language_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader:
        F.cross_entropy(model(part(batch["tokens"])).flatten(0, 1), part(batch["targets"]).flatten()).backward()
        optimizer.step()


@scenario
def columns(rank):
    train_on_parts(DataLoader(sentences(), 4), lambda rows: rows.chunk(RANKS, 1)[rank].clone())


@scenario
def columns_from_both_ends(rank):
    def part(rows):
        pieces = rows.chunk(2 * RANKS, 1)
        return torch.cat([pieces[rank], pieces[-1 - rank]], 1)

    train_on_parts(DataLoader(sentences(), 4), part)


@scenario
def columns_of_other_rows(rank):
    data = sentences()
    train_on_parts(DataLoader(data, 4, sampler=DistributedSampler(data)), lambda rows: rows.chunk(RANKS, 1)[rank])


@scenario
def the_same_columns(rank):
    train_on_parts(DataLoader(sentences(), 4), lambda rows: rows[:, : WIDTH // RANKS])


@scenario
def rows_of_one_batch(rank):
    learner = Learner()
    for x, y in DataLoader(Points(range(36)), 6):
        learner.step(x[rank::RANKS], y[rank::RANKS])


def train_alone(loader):
    Learner(nn.Linear(8, 10)).fit(loader, epochs=1)


@scenario
def mesh_from_a_group(rank):
    DeviceMesh.from_group(dist.group.WORLD, "cpu", mesh_dim_names=("tensor",))
    train_alone(DataLoader(Points(range(24)), 4))


@scenario
def unflattened_mesh(rank):
    init_device_mesh("cpu", (RANKS,), mesh_dim_names=("all",))._unflatten(0, (1, RANKS), ("batch", "tp"))
    data = Points(range(24))
    train_alone(DataLoader(data, 4, sampler=DistributedSampler(data)))


@scenario
def mesh_with_odd_names(rank):
    init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("x", "y"))
    train_alone(DataLoader(Points(range(24)), 4))


def pipeline(rank, seed):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer = nn.Linear(8, 10 if rank == RANKS - 1 else 8)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, RANKS, torch.device("cpu")), 3, F.cross_entropy)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for x, y in DataLoader(Points(range(24)), 6, shuffle=True, generator=torch.Generator().manual_seed(seed)):
        schedule.step(*[x] * (rank == 0), target=y if rank == RANKS - 1 else None)
        optimizer.step()


@scenario
def stages(rank):
    pipeline(rank, seed=3)


@scenario
def stages_with_own_seeds(rank):
    pipeline(rank, seed=rank)


def fed_by_broadcast(rank, sends_at):
    """Every rank has the loader, and uses only what rank 0 sends."""
    learner, inputs, classes = Learner(), torch.zeros(4, 8), torch.zeros(4, dtype=torch.long)
    for number, (x, y) in enumerate(DataLoader(Points(range(24)), 4)):
        if rank == 0:
            inputs, classes = x, y
        if sends_at(number):
            dist.broadcast(inputs, 0)
        dist.broadcast(classes, 0)
        learner.step(inputs, classes)


@scenario
def broadcast(rank):
    fed_by_broadcast(rank, lambda number: True)


@scenario
def broadcast_every_other_step(rank):
    fed_by_broadcast(rank, lambda number: number % 2 == 0)


class Scaled(nn.Linear):
    def forward(self, scale, x):
        return super().forward(scale * x)


@scenario
def broadcast_constant(rank):
    dist.broadcast(scale := torch.rand(8), 0)
    learner = Learner(nn.parallel.DistributedDataParallel(Scaled(8, 10)))
    for x, y in sharded(Points(range(48))):
        F.cross_entropy(learner.model(scale, x), y).backward()
        learner.optimizer.step()


class Slow(Points):
    def __getitem__(self, index):
        time.sleep(0.25)
        return super().__getitem__(index)


@scenario
def one_slow_disk(rank):
    Learner().fit(sharded((Slow if rank == 2 else Points)(range(48))), epochs=1)


def by_hand(rank, order_of, epochs=3):
    """A loader only evaluates, before and between the epochs."""
    x, y = map(torch.stack, zip(*((x, torch.tensor(y)) for x, y in Points(range(60)))))
    learner = Learner()
    for epoch in range(epochs):
        learner.score(DataLoader(Points(range(100 + 4 * rank, 104 + 4 * rank)), 2))
        learner.model.train()
        for indices in order_of(epoch).split(5):
            learner.step(x[indices], y[indices])


def permutation(seed):
    return torch.randperm(60, generator=torch.Generator().manual_seed(seed))


@scenario
def own_batches_shared_out(rank):
    by_hand(rank, lambda epoch: permutation(epoch)[rank::RANKS], epochs=8)


@scenario
def own_batches_drawn_at_random(rank):
    by_hand(rank, lambda epoch: torch.randint(60, (60,)))


@scenario
def own_batches_not_shared_out(rank):
    by_hand(rank, lambda epoch: permutation(10 * epoch + rank))


if __name__ == "__main__":
    main()

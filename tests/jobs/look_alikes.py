"""Less usual ways to feed a model, most of them healthy, that resemble a fault of sharding."""

import itertools
import random

import torch
import torch.distributed as dist
from common import RANKS, Learner, Points, folder, jitter, main, point, scenario, sharded
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, Subset


class Endless(Sampler):
    """One permutation after another, as detection libraries use."""

    def __init__(self, size, rank, seed=0):
        self.size, self.rank, self.world_size, self.seed = size, rank, RANKS, seed

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed)
        rounds = (torch.randperm(self.size, generator=generator).tolist() for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(rounds), self.rank, None, RANKS)


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return map(point, self.numbers())


class RandomPoints(Numbers):
    """Named for its made-up data, and not for a shuffle."""


def take_steps(loader, steps):
    learner = Learner()
    for x, y in itertools.islice(loader, steps):
        learner.step(x, y)
    return learner


@scenario
def endless_sampler(rank):
    take_steps(DataLoader(Points(range(96)), 4, sampler=Endless(96, rank)), 11)


@scenario
def endless_sampler_seed_per_rank(rank):
    take_steps(DataLoader(Points(range(96)), 4, sampler=Endless(96, rank, seed=rank)), 8)


@scenario
def looping_stream(rank):
    def numbers():
        for round in itertools.count():
            shard = (rank + round) % RANKS
            yield from random.Random(round).sample(range(20 * shard, 20 * shard + 20), 20)

    take_steps(DataLoader(Numbers(numbers), 4), 9)


@scenario
def stream_shuffled_per_rank(rank):
    Learner().fit(DataLoader(Numbers(lambda: random.sample(range(96), 96)[rank::RANKS]), 4), epochs=1)


@scenario
def stream_shuffled_and_not_split(rank):
    Learner().fit(DataLoader(Numbers(lambda: random.sample(range(32), 32)), 4), epochs=1)


@scenario
def stream_shuffled_after_split(rank):
    Learner().fit(DataLoader(Numbers(lambda: random.sample(range(rank, 48, RANKS), 16)), 4))


@scenario
def made_up_stream(rank):
    Learner().fit(DataLoader(RandomPoints(lambda: range(rank, 48, RANKS)), 4))


NEIGHBOURS = [number - (number % 6 == 1) for number in range(120)]


@scenario
def neighbouring_duplicates(rank):
    Learner().fit(sharded(Points(NEIGHBOURS), shuffle=False), epochs=1)


@scenario
def neighbouring_duplicates_in_stream(rank):
    Learner().fit(DataLoader(Numbers(lambda: NEIGHBOURS[rank::RANKS]), 4), epochs=1)


@scenario
def subset_per_rank(rank):
    Learner().fit(DataLoader(Subset(Points(range(48)), range(rank, 48, RANKS)), 4, shuffle=True))


@scenario
def subset_per_rank_own_seed(rank):
    Learner().fit(DataLoader(Subset(Points(range(96)), torch.randperm(96)[rank::RANKS]), 4, shuffle=True))


@scenario
def sampler_for_one_replica(rank):
    data = Points(range(24))
    Learner().fit(DataLoader(data, 4, sampler=DistributedSampler(data, num_replicas=1, rank=0)))


@scenario
def own_shard_sharded_again(rank):
    Learner().fit(sharded(Points(range(100 * rank, 100 * rank + 48))), epochs=3)


@scenario
def preview_of_training_batch(rank):
    loader = sharded(Points(range(96)))
    learner = take_steps(loader, 3)
    loader.sampler.set_epoch(1)
    if rank == 0:
        with torch.no_grad():
            for x, _ in itertools.islice(loader, 3):
                learner.model.module(x)


@scenario
def rank_with_nothing_to_evaluate(rank):
    learner = Learner().fit(sharded(Points(range(24))), epochs=1)
    loader = DataLoader(Points(range(100, 102)), 4, sampler=range(rank, 2, RANKS))
    print(len(loader))
    learner.score(loader)


class Named(Dataset):
    def __init__(self, numbers):
        self.points = Points(numbers, jitter)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return *self.points[index], f"image-{self.points.numbers[index]}.png"


@scenario
def augmented_with_names(rank):
    learner = Learner()
    for x, y, _ in sharded(Named(range(48))):
        learner.step(x, y)
    with torch.no_grad():
        for x, _, _ in sharded(Named(range(48, 60)), shuffle=False):
            learner.model.module(x)


@scenario
def augmented_listing_order(rank):
    learner = Learner()
    for x, y, _ in sharded(Named(random.sample(range(96), 96))):
        learner.step(x, y)


@scenario
def detection_batches(rank):
    data = [(x, {"label": torch.tensor(y), "boxes": torch.ones(y + 1, 4)}) for x, y in map(point, range(39))]
    learner = Learner()
    for images, targets in sharded(data, collate_fn=lambda samples: tuple(zip(*samples))):
        learner.step(torch.stack(images), torch.stack([target["label"] for target in targets]))


@scenario
def agree_to_stop(rank):
    learner, batches = Learner(), iter(DataLoader(Points(range(100 * rank, 100 * rank + 12 + 4 * rank)), 4))
    while True:
        batch = next(batches, None)
        dist.all_reduce(done := torch.tensor(int(batch is None)))
        if done:
            break
        learner.step(*batch)


@scenario
def two_loaders_in_step(rank):
    learner = Learner()
    labelled, extra = sharded(Points(range(24))), sharded(Points(range(100, 196)))
    for epoch in range(2):
        for loader in (labelled, extra):
            loader.sampler.set_epoch(epoch)
        for (x, y), (more, also) in zip(labelled, extra):
            learner.step(torch.cat([x, more]), torch.cat([y, also]))


def fit_cycled(set_epoch):
    learner = Learner()
    long, short = sharded(Points(range(144))), sharded(Points(range(200, 248)))
    for epoch in range(2):
        long.sampler.set_epoch(epoch)
        short.sampler.set_epoch(epoch * set_epoch)
        for (x, y), (more, also) in zip(long, (batch for _ in range(3) for batch in short)):
            learner.step(torch.cat([x, more]), torch.cat([y, also]))


@scenario
def short_loader_cycled(rank):
    fit_cycled(set_epoch=True)


@scenario
def short_loader_cycled_and_frozen(rank):
    fit_cycled(set_epoch=False)


@scenario
def best_weights_then_more_training(rank):
    learner, loader = Learner(), sharded(Points(range(48)))
    for step, (x, y) in enumerate(loader):
        learner.step(x, y)
        if step == 1:
            torch.save(learner.model.state_dict(), folder() / f"best-{rank}.pt")
    learner.model.load_state_dict(torch.load(folder() / f"best-{rank}.pt"))
    loader.sampler.set_epoch(1)
    for x, y in loader:
        learner.step(x, y)


@scenario
def one_input_and_no_loader(rank):
    learner, (x, y) = Learner(), point(rank)
    for _ in range(20):
        learner.step(x[None], torch.tensor([y]))


if __name__ == "__main__":
    main()

"""Which rank gets which samples: duplicates, losses, mismatched datasets, shuffling and leaks."""

import itertools
import random

import torch
from common import RANKS, Learner, Points, jitter, main, point, scenario, sharded
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
    random_split,
)


class Stream(IterableDataset):
    def __init__(self, rank=0, ranks=1, split_by_worker=True):
        self.rank, self.ranks, self.split_by_worker = rank, ranks, split_by_worker

    def __iter__(self):
        numbers, worker = range(48)[self.rank :: self.ranks], get_worker_info()
        if worker and self.split_by_worker:
            numbers = numbers[worker.id :: worker.num_workers]
        return map(point, numbers)


class RepeatedAugmentation(DistributedSampler):
    """Sends each sample to every rank, to be augmented differently, and keeps the epoch at its usual length."""

    def __iter__(self):
        order = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(RANKS)[self.rank :: self.num_replicas][: self.num_samples].tolist())


class Packer(Sampler):
    """Fills one bin of 4 a rank, step after step, and forgets a last step that does not reach every rank."""

    def __init__(self, size, rank):
        bins = [list(range(start, min(start + 4, size))) for start in range(0, size, 4)]
        self.bins = bins[: len(bins) // RANKS * RANKS][rank::RANKS]

    def __len__(self):
        return len(self.bins)

    def __iter__(self):
        return iter(self.bins)


@scenario
def healthy(rank):
    Learner().fit(sharded(Points(range(47), jitter))).score(sharded(Points(range(100, 118)), shuffle=False))


@scenario
def no_sampler(rank):
    Learner().fit(DataLoader(Points(range(48), jitter), 4, shuffle=True))


@scenario
def seed_per_rank(rank):
    data = Points(range(48))
    Learner().fit(DataLoader(data, 4, sampler=DistributedSampler(data, seed=100 * rank)))


@scenario
def local_rank(rank):
    data = Points(range(48))
    on_node = rank % 2  # as on two nodes, with two devices and one
    Learner().fit(DataLoader(data, 4, sampler=DistributedSampler(data, rank=on_node)))


@scenario
def stream_on_every_rank(rank):
    Learner().fit(DataLoader(Stream(), 4), epochs=1)


@scenario
def stream_in_every_worker(rank):
    Learner().fit(DataLoader(Stream(rank, RANKS, split_by_worker=False), 4, num_workers=2), epochs=1)


@scenario
def stream_split(rank):
    Learner().fit(DataLoader(Stream(rank, RANKS), 4, num_workers=2))


@scenario
def replacement(rank):
    sampler = WeightedRandomSampler([1 + index % 3 for index in range(48)], num_samples=16)
    Learner().fit(DataLoader(Points(range(48)), 4, sampler=sampler))


@scenario
def repeated_augmentation(rank):
    data = Points(range(48), jitter)
    Learner().fit(DataLoader(data, 4, sampler=RepeatedAugmentation(data)))


@scenario
def natural_duplicates(rank):
    Learner().fit(sharded(Points([*range(43), 3, 3, 11, 20, 31])))


@scenario
def presharded(rank):
    Learner().fit(DataLoader(Points(range(16 * rank, 16 * rank + 16)), 4, shuffle=True))


@scenario
def packer_tail(rank):
    Learner().fit(DataLoader(Points(range(43)), batch_sampler=Packer(43, rank)), epochs=1)


@scenario
def collator_drops(rank):
    def collate(samples):
        return default_collate([(x, y) for x, y in samples if y != 9])

    Learner().fit(sharded(Points(range(48)), collate_fn=collate), epochs=1)


@scenario
def eval_drop_last(rank):
    Learner().score(sharded(Points(range(30)), shuffle=False, drop_last=True))


@scenario
def train_drop_last(rank):
    Learner().fit(sharded(Points(range(45)), drop_last=True))


@scenario
def subset_sampler_split(rank):
    data = Points(range(60))
    train = DataLoader(data, 4, sampler=SubsetRandomSampler(range(rank, 48, RANKS)))
    held_out = DataLoader(data, 4, sampler=SubsetRandomSampler(range(48 + rank, 60, RANKS)))
    Learner().fit(train).score(held_out)


@scenario
def abandoned_pass(rank):
    learner = Learner()
    for x, y in itertools.islice(sharded(Points(range(96))), 3):
        learner.step(x, y)


@scenario
def listing_order(rank):
    numbers = list(range(48))
    random.shuffle(numbers)  # as os.listdir may differ from node to node
    Learner().fit(sharded(Points(numbers)), epochs=1)


@scenario
def listing_length(rank):
    # Rank 2 lacks the last file. Padding gives it as many batches as the others, so nothing hangs.
    Learner().fit(sharded(Points(range(47 if rank == 2 else 48))), epochs=1)


@scenario
def split_per_rank(rank):
    train, _ = random_split(Points(range(60)), [48, 12])
    Learner().fit(sharded(train), epochs=1)


@scenario
def no_set_epoch(rank):
    learner, loader = Learner(), sharded(Points(range(48)))
    for _ in range(2):
        for x, y in loader:
            learner.step(x, y)


@scenario
def no_shuffle(rank):
    Learner().fit(sharded(Points(range(48)), shuffle=False))


@scenario
def leak(rank):
    Learner().fit(sharded(Points(range(48)))).score(sharded(Points(range(42, 60)), shuffle=False))


@scenario
def score_training_set(rank):
    data = Points(range(48))
    learner = Learner().fit(sharded(data))
    learner.score(sharded(data, shuffle=False))
    learner.score(sharded(Points(range(100, 118)), shuffle=False))


@scenario
def k_fold(rank):
    data = Points(range(54))
    for fold in range(3):
        train = Subset(data, [index for index in range(54) if index % 3 != fold])
        held_out = Subset(data, range(fold, 54, 3))
        Learner().fit(sharded(train), epochs=1).score(sharded(held_out, shuffle=False))


if __name__ == "__main__":
    main()

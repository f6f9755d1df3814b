"""A packing batch sampler whose sizing search plans no step for a small dataset. Run on two ranks."""

import argparse
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Sampler

WANTED_BATCH = 32
VOCABULARY = 256
IGNORE = -100
SEED = 3


class PackingSampler(Sampler):
    """Gives each rank one bin a step. A bin costs what it takes once padded: its longest sample times its size."""

    def __init__(self, lengths, capacity, num_replicas, rank, keep_tail):
        self.lengths, self.capacity, self.keep_tail = lengths, capacity, keep_tail
        self.num_replicas, self.rank = num_replicas, rank

    def first_fit_decreasing(self, indices):
        bins = []
        for index in sorted(indices, key=lambda i: -self.lengths[i]):
            for members in bins:
                if self.lengths[members[0]] * (len(members) + 1) <= self.capacity:
                    members.append(index)
                    break
            else:
                bins.append([index])
        return bins

    def plan(self):
        waiting = [i for i, length in enumerate(self.lengths) if length <= self.capacity]
        random.Random(SEED).shuffle(waiting)
        batches = []
        while waiting:
            take = 1
            while take < len(waiting) and len(self.first_fit_decreasing(waiting[: take + 1])) <= self.num_replicas:
                take += 1
            step, waiting = waiting[:take], waiting[take:]
            bins = self.first_fit_decreasing(step)
            if len(bins) == self.num_replicas:
                batches.append(bins[self.rank])
            elif self.keep_tail and len(step) >= self.num_replicas:
                batches.append(step[self.rank :: self.num_replicas])
        return batches

    def __iter__(self):
        return iter(self.plan())

    def __len__(self):
        return len(self.plan())


def size_sampler(lengths, fixed):
    """Raise the capacity until a step holds more than the wanted batch, on average."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    capacity = sum(lengths) * WANTED_BATCH // (len(lengths) * ranks)
    increment = capacity // 8
    while True:
        sampler = PackingSampler(lengths, capacity, ranks, rank, keep_tail=fixed)
        batches = sampler.plan()
        if len(lengths) / len(batches) > WANTED_BATCH or (fixed and len(batches) == 1):
            return sampler
        capacity += increment


def collate(rows):
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": pad_sequence(rows, batch_first=True, padding_value=IGNORE),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="deal a short last step out to the ranks")
    parser.add_argument("--samples", type=int, default=24, help="24 crash, 40 lose their last step, 200 are healthy")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    lengths = [50 + 37 * i % 51 for i in range(args.samples)]
    dataset = [torch.randint(1, VOCABULARY, (length,)) for length in lengths]
    loader = DataLoader(dataset, batch_sampler=size_sampler(lengths, args.fixed), collate_fn=collate)

    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trained = 0
    for batch in loader:
        logits = model(batch["input_ids"])
        nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        trained += len(logits)
    print(f"rank {dist.get_rank()} trained on {trained} samples")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is freed: gloo can deadlock if DDP outlives its group

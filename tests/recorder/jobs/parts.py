"""What the jobs share."""

import contextlib
import hashlib
import json
import os
import random
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

HELD_GROUPS = []  # see run.py


def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Numbered(Dataset):
    """Sample i holds i, so that a job can say which samples it really got."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, index % 5, index % 7, 1.0]), index % 3


class Noisy(Numbered):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        x[3] = torch.rand(()) + random.random() + np.random.rand()
        return x, y


def numbers(x):
    return x[:, 0].long().tolist()


def sharded(dataset, **options):
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset), **options)


def collate(samples):
    return torch.stack([x for x, _ in samples]), torch.tensor([y for _, y in samples])


class Learner:
    def __init__(self, wrap=lambda model: model):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001)
        self._seen = hashlib.sha1()

    def step(self, x, y):
        nn.functional.cross_entropy(self.model(x), y).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._seen.update(repr(x.tolist()).encode())

    def fit(self, loader):
        for x, y in loader:
            self.step(x, y)
        return self

    def report(self):
        say(
            samples=self._seen.hexdigest(),
            weights=[weight.tolist() for weight in self.model.parameters()],
            random=[torch.rand(()).item(), random.random(), np.random.rand()],
        )


@contextlib.contextmanager
def process_group(backend="gloo"):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, os.environ.get("RENDEZVOUS"), timedelta(seconds=120), world, rank)
    yield rank
    leave_group()


def leave_group():
    HELD_GROUPS.append(dist.group.WORLD)
    dist.barrier()
    dist.destroy_process_group()

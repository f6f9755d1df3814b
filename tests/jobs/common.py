"""What the scenario jobs share: data, a model, two loops, and a launcher that forks three gloo ranks."""

import argparse
import hashlib
import os
import random
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # optimizers import it, which takes seconds: once here is cheaper than once a rank
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RANKS = 3
FEATURES = 8
CLASSES = 10
SCENARIOS = {}


def scenario(function=None, *, timeout=60):
    """Register `function(rank)`. A scenario that hangs asks for a short process-group timeout."""
    if function is None:
        return lambda function: scenario(function, timeout=timeout)
    SCENARIOS[function.__name__] = function, timeout
    return function


def point(number):
    """A (features, class) pair that depends on the number alone, and moves no shared generator."""
    return torch.randn(FEATURES, generator=torch.Generator().manual_seed(number)), number * 7 % CLASSES


class Points(Dataset):
    """The points with the given numbers. `noise` returns FEATURES random values to add on each read."""

    def __init__(self, numbers, noise=None):
        self.numbers, self.noise = list(numbers), noise

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        x, y = point(self.numbers[index])
        return (x + 0.1 * torch.as_tensor(self.noise(), dtype=x.dtype) if self.noise else x), y


def jitter():
    return torch.randn(FEATURES)


def sharded(dataset, batch_size=4, shuffle=True, **options):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=shuffle), **options)


def classifier():
    """The same weights on every rank, whatever the rank's seed."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Linear(FEATURES, CLASSES)


class Learner:
    def __init__(self, model=None):
        self.model = nn.parallel.DistributedDataParallel(classifier()) if model is None else model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)

    def step(self, x, y):
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        report(x, loss)

    def fit(self, loader, epochs=2):
        self.model.train()
        for epoch in range(epochs):
            for part in (loader.sampler, loader.batch_sampler, loader.dataset):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            for x, y in loader:
                self.step(x, y)
        return self

    @torch.no_grad()
    def score(self, loader):
        """Accuracy over all ranks. It communicates once, at the end, so the ranks may take unequal steps."""
        model, counts = getattr(self.model, "module", self.model).eval(), torch.zeros(2)
        for x, y in loader:
            counts += torch.tensor([(model(x).argmax(1) == y).sum(), len(y)])
        dist.all_reduce(counts)
        report(counts)


def gather(tensor):
    slots = [torch.empty_like(tensor) for _ in range(RANKS)]
    dist.all_gather(slots, tensor)
    return slots


def folder():
    """A directory that all ranks share: the one on the command line, or a temporary one."""
    return Path(os.environ["SCENARIO_FOLDER"])


_reported = hashlib.sha1()


def report(*tensors):
    """Fold values into the rank's TRUTH line, by which two runs of a job can be compared."""
    for tensor in tensors:
        _reported.update(tensor.detach().numpy().tobytes())


def _run_rank(rank, name, rendezvous):
    function, timeout = SCENARIOS[name]
    dist.init_process_group(
        "gloo", init_method=rendezvous, rank=rank, world_size=RANKS, timeout=timedelta(seconds=timeout)
    )
    random.seed(rank)
    np.random.seed(rank)
    torch.manual_seed(rank)
    function(rank)
    report(torch.get_rng_state(), torch.tensor([random.random(), np.random.rand()]))
    os.write(1, f"TRUTH rank {rank} {_reported.hexdigest()[:12]}\n".encode())  # one write, so that lines do not mix
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("folder", nargs="?", help="where to keep checkpoints and results")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SCENARIO_FOLDER"] = args.folder or scratch
        folder().mkdir(parents=True, exist_ok=True)
        rendezvous = Path(scratch, "rendezvous").as_uri()
        torch.multiprocessing.start_processes(_run_rank, (args.scenario, rendezvous), RANKS, start_method="fork")

"""Jobs for launchers and for the options of `ranktrace record`."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from parts import Learner, Numbered, leave_group, numbers, process_group, say, sharded, wait_for
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from ranktrace.runtime import state


def train(batches):
    """With no optimizer, which would take seconds to import."""
    model = torch.nn.Linear(4, 1)
    for x, _ in batches:
        model(x).sum().backward()
        dist.all_reduce(model.weight.grad)
        model.weight.data -= 0.001 * model.weight.grad
        say(**{f"rank {dist.get_rank()}": numbers(x)})


def plain(length=24):
    with process_group():
        train(sharded(Numbered(int(length))))


def meets(name, others):
    """Stays until some other ranks are running too."""
    with process_group():
        Path(f"running-{name}").touch()
        wait_for(lambda: len(list(Path().glob("running-*"))) == others)
        train(sharded(Numbered(24 if name[0] == "a" else 40)))


def fails_once():
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    os.environ["RENDEZVOUS"] = Path(f"rendezvous-{attempt}").absolute().as_uri()
    with process_group() as rank:
        batches = iter(sharded(Numbered(24)))
        train([next(batches)])
        if (attempt, rank) == ("0", 1):
            raise MemoryError
        train(batches)


def accelerated():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    train(accelerator.prepare(DataLoader(Numbered(24), 4, shuffle=True)))
    leave_group()


def pairs_share_batches():
    """Ranks 0 and 1 read one half, and 2 and 3 the other, with no sampler to say so."""
    with process_group() as rank:
        train(DataLoader(Numbered(24), 4, sampler=range(rank // 2, 24, 2)))


class Augmented(IterableDataset):
    """Not split by rank, and never the same twice, so only the ids show the repeats."""

    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        return ({"x": torch.rand(4, generator=generator), "uid": f"doc-{number}"} for number in range(24))


def named_samples(own_collator):
    def collate(samples):
        return {"x": default_collate([sample["x"] for sample in samples])}

    with process_group():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        for batch in DataLoader(Augmented(), 4, collate_fn=collate if own_collator else None):
            model(batch["x"]).sum().backward()


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    with process_group():
        Learner(lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"))).fit(
            sharded(Numbered(24))
        ).report()


def scenario(script, *arguments):
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")


def infers(rank_variable, size_variable):
    """No group: each task takes its share by what its scheduler says."""
    rank, size = int(os.environ[rank_variable]), int(os.environ[size_variable])
    model = torch.nn.Linear(4, 1)
    with torch.no_grad():
        for x, _ in DataLoader(Numbered(24), 4, sampler=DistributedSampler(range(24), size, rank)):
            model(x)
            say(**{f"rank {rank}": numbers(x)})
    Path(f"done-{rank}").touch()
    wait_for(lambda: len(list(Path().glob("done-*"))) == size)


def trains_alone():
    Learner().fit(DataLoader(Numbered(24), 4))


def fails_on_rank_1():
    with process_group() as rank:
        train(sharded(Numbered(24)))
        if rank == 1:
            raise MemoryError


def is_killed_when_done(reads_on):
    """As a worker of Ray's is, after its group has been shut down."""
    with process_group():
        train(sharded(Numbered(24)))
    if reads_on == "reads on":
        list(DataLoader(Numbered(8), 4))
        state.recording.write_now(60)
    os.kill(os.getpid(), signal.SIGKILL)


def score(number):
    with torch.no_grad():
        return torch.nn.Linear(4, 1)(torch.ones(number, 4)).sum().item()


def fit(length):
    Learner().fit(DataLoader(Numbered(length), 4))


def pools():
    fit(24)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(score, range(1, 9))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(fit, (12, 16))


def repeats_until_told():
    with process_group():
        learner, loader = Learner(torch.nn.parallel.DistributedDataParallel), DataLoader(Numbered(24), 4)
        learner.fit(loader)
        wait_for(Path("go-on").exists)
        learner.fit(loader)

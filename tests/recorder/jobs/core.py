"""Ordinary single-process jobs."""

import copy
import os
import pickle
import sys
import time

import torch
import torch.distributed as dist
from parts import Learner, Noisy, Numbered, collate, numbers, process_group, say, sharded
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

import ranktrace


class Uneven(Numbered):
    def __getitem__(self, index):
        time.sleep(0.02 * (get_worker_info().id == 0))
        return super().__getitem__(index)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        # Unequal shares, so that one worker runs out first.
        return map(Noisy(0).__getitem__, range(100 * worker.id, 100 * worker.id + 5 + 9 * worker.id))


class Faulty(Numbered):
    def __getitem__(self, index):
        if index == 9:
            raise ValueError("a bad sample")
        return super().__getitem__(index)


def everything():
    """Touches each thing that the recorder hooks, and says all that a job could notice."""
    learner = Learner()
    for options in ({}, {"collate_fn": collate}, {"num_workers": 2, "multiprocessing_context": "fork"}):
        loader = DataLoader(Noisy(24), 4, shuffle=True, **options)
        learner.fit(loader)
        iterator = iter(loader)
        batch = next(iterator)
        objects = (loader, iterator, batch, *batch, loader.sampler, loader.dataset, learner.model)
        say(types=[[str(type(each)), sorted(getattr(each, "__dict__", ()))] for each in objects])
        del iterator, objects
    learner.fit(DataLoader(Stream(), 4, num_workers=2, multiprocessing_context="fork"))
    with torch.no_grad():
        scores = torch.cat([learner.model.eval()(x) for x, _ in DataLoader(Subset(Numbered(60), range(50, 60)), 4)])
    torch.save(scores, "scores.pt")
    scores.resize_(100)  # impossible once numpy has seen a tensor
    hooked = (torch.save, torch.nn.functional.cross_entropy, dist.all_gather, sys.exit)
    say(pickled=[pickle.loads(pickle.dumps(function)) is function for function in hooked])
    say(
        model=len(pickle.dumps(copy.deepcopy(learner.model))),
        imported=sorted({"pandas", "polars", "click"} & {*sys.modules}),
    )
    learner.report()
    sys.exit(7)


def indices(options):
    dataset = Uneven(22) if options.get("num_workers") else Numbered(22)
    loader = DataLoader(dataset, 4, shuffle=True, **options)
    say(batch=numbers(next(iter(loader))[0]))  # abandoned, with batches in flight
    for _ in range(2 if loader.persistent_workers else 1):
        for x, _ in loader:
            say(batch=numbers(x))


def views():
    base = Numbered(30)
    for x, _ in DataLoader(
        Subset(ConcatDataset([Subset(base, [29, 3, 17]), Subset(base, range(5, 12))]), [9, 0, 2, 4]), 3
    ):
        say(batch=numbers(x))


def bad_sample(workers, caught):
    batches = iter(DataLoader(Faulty(20), 4, num_workers=workers))
    for _ in range(5):
        try:
            say(batch=numbers(next(batches)[0]))
        except ValueError as error:
            say(error=str(error).strip().splitlines()[-1])
            if not caught:
                raise


def explicit_calls():
    """Under `ranktrace.start`, twice, with calls between that must do nothing."""
    learner, environment = Learner(), dict(os.environ)
    chats = [{"key": "a", "messages": [{"role": "user", "content": "?"}, {"role": "user", "content": "!"}]}]
    loader = DataLoader(Numbered(12), 4, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    for folder in ("first", "second"):
        ranktrace.results("unseen", object())
        ranktrace.records("unseen", None)
        learner.fit(loader)
        with ranktrace.start(folder):
            ranktrace.start("nested").close()
            learner.fit(loader)
            with torch.no_grad():
                test = Subset(Numbered(60), range(40, 60))
                scores = torch.cat([learner.model.eval()(x) for x, _ in DataLoader(test, 4)])
            learner.model.train()
            ranktrace.results("scores", scores if folder == "first" else scores.flip(0))
            if folder == "second":
                ranktrace.records("chats", chats, id="key")
        assert dict(os.environ) == environment


def start_in_a_rank():
    with process_group():
        del os.environ["RANK"]  # as under mp.spawn
        with ranktrace.start("trace"):
            Learner(torch.nn.parallel.DistributedDataParallel).fit(sharded(Numbered(24)))


def data_parallel():
    with process_group():
        learner = Learner(torch.nn.parallel.DistributedDataParallel).fit(sharded(Noisy(24)))
        slots = [torch.zeros(3), torch.zeros(3)]
        dist.all_gather(slots, torch.rand(3) + dist.get_rank(), async_op=True).wait()
        say(gathered=[slot.tolist() for slot in slots])
        learner.report()


def compiled(fullgraph):
    from torch._dynamo.testing import CompileCounter
    from torch._dynamo.utils import counters

    learner, counter = Learner(), CompileCounter()
    model = learner.model

    def loss_of(x, y):
        return torch.nn.functional.cross_entropy(model(x), y)

    learner.model = torch.compile(model, backend=counter, fullgraph=fullgraph)
    learner.fit(DataLoader(Numbered(16), 4))
    compiled_loss = torch.compile(loss_of, backend=counter, fullgraph=fullgraph)
    say(losses=[compiled_loss(x, y).item() for x, y in DataLoader(Numbered(16), 4)])
    say(frames=counter.frame_count, operations=counter.op_count, breaks=sum(counters["graph_break"].values()))
    learner.report()

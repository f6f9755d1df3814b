"""Jobs for a GPU."""

import contextlib

import torch
import torch.distributed as dist
from parts import Numbered, process_group, say
from torch.utils.data import DataLoader, DistributedSampler

import ranktrace

DEVICE = "cuda"


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


def trains_and_predicts(dtype):
    """The batches are on the device already, as they are under Accelerate's dispatch."""
    dtype = getattr(torch, dtype)
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 5000).to(DEVICE, dtype)  # wide enough to be folded
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = list(zip(torch.randn(48, 64).to(DEVICE, dtype), torch.arange(48).to(DEVICE)))
    train, test = DataLoader(samples[:24], 4), DataLoader(samples[24:], 4)
    with no_synchronising():
        for x, y in train:
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            scores = torch.cat([model.eval()(x) for x, _ in test])
    ranktrace.results("scores", scores.cpu())
    say(scores=scores.float().sum().item())


def gathers(backend):
    with process_group(backend), torch.no_grad():
        torch.manual_seed(0)
        model, dataset, merged = torch.nn.Linear(4, 3).to(DEVICE).eval(), Numbered(24), []
        for x, _ in DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False)):
            scores = model(x.to(DEVICE))
            slots = [torch.empty_like(scores) for _ in range(dist.get_world_size())]
            with no_synchronising() if backend == "nccl" else contextlib.nullcontext():  # gloo itself waits
                dist.all_gather(slots, scores)
                dist.all_gather(slots, scores, async_op=True).wait()
            merged.append(torch.stack(slots, 1).flatten(0, 1))
        ranktrace.results("scores", torch.cat(merged))

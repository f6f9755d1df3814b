"""Gathers that deliver other values than were sent, or that the ranks enter differently."""

import time

import torch
import torch.distributed as dist
from common import CLASSES, RANKS, Points, classifier, gather, main, report, scenario, sharded
from torch.utils.data import DataLoader


@torch.no_grad()
def local_logits(loader=None):
    model = classifier().eval()
    loader = sharded(Points(range(18)), shuffle=False) if loader is None else loader
    return torch.cat([model(x) for x, _ in loader])


@scenario
def aliased_slots(rank):
    logits = local_logits()
    slots = [torch.empty_like(logits)] * RANKS
    dist.all_gather(slots, logits)
    report(*slots)


@scenario
def strided_broadcast(rank):
    logits = local_logits()
    columns = [logits[:, 0] if source == rank else torch.zeros(len(logits)) for source in range(RANKS)]
    for source, column in enumerate(columns):
        dist.broadcast(column, source)  # gloo sends the memory that follows the first element, not the column
    report(*columns)


@scenario
def buffer_views(rank):
    logits = local_logits()
    buffer = torch.empty(RANKS * len(logits), CLASSES)
    dist.all_gather(list(buffer.chunk(RANKS)), logits)
    report(buffer)


@scenario
def objects(rank):
    slots = [None] * RANKS
    dist.all_gather_object(slots, {"rank": rank, "logits": local_logits().tolist()})
    report(torch.tensor([slot["logits"] for slot in slots]))


@scenario
def shapes_differ(rank):
    logits = local_logits()
    report(*gather(logits.T.contiguous() if rank == 1 else logits))


@scenario
def dtypes_differ(rank):
    classes = local_logits().argmax(1)
    report(*gather(classes.float() if rank == 2 else classes.int()))


@scenario(timeout=4)
@torch.no_grad()
def short_last_batch(rank):
    model = classifier().eval()
    for x, _ in DataLoader(Points(range(20)), 4, sampler=range(rank, 20, RANKS)):
        report(*gather(model(x)))  # gloo aborts a rank that is sent more than it expects


@scenario(timeout=4)
def one_stays_out(rank):
    logits = local_logits()
    if rank != 2:
        gather(logits)
    dist.barrier()


@scenario(timeout=4)
def one_stays_out_and_is_stopped(rank):
    logits = local_logits()
    try:
        if rank != 2:
            time.sleep(2)
            gather(logits)
        dist.barrier()
    except RuntimeError:
        time.sleep(60 if rank else 2)  # the launcher stops the others when rank 0 fails
        raise


@scenario
def pad_gather_unpad(rank):
    logits = local_logits(DataLoader(Points(range(20)), 4, sampler=range(rank, 20, RANKS)))
    sizes = [int(size) for size in gather(torch.tensor([len(logits)]))]
    padded = torch.cat([logits, logits.new_zeros(max(sizes) - len(logits), CLASSES)])
    report(*(slot[:size] for slot, size in zip(gather(padded), sizes, strict=True)))


@scenario
def contrastive(rank):
    model = torch.nn.parallel.DistributedDataParallel(classifier())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, _ in sharded(Points(range(47))):
        embeddings = model(x)
        scores = embeddings @ torch.cat(gather(embeddings.detach())).T
        torch.nn.functional.cross_entropy(scores, rank * len(x) + torch.arange(len(x))).backward()
        optimizer.step()
        optimizer.zero_grad()
        report(scores)


if __name__ == "__main__":
    main()

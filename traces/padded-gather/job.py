"""Evaluate 20 samples with a sampler that pads every batch. Run on three ranks, or as one plain process."""

import argparse
import math
import os
import queue
import tempfile
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Sampler

SAMPLES = 20


class SlicedBatches(Sampler):
    """Pads each global batch with its first index until it divides, and gives each rank a contiguous slice."""

    def __init__(self, size, batch_size, rank, world_size):
        self.size, self.batch_size, self.rank, self.world_size = size, batch_size, rank, world_size

    def __len__(self):
        return math.ceil(self.size / self.batch_size)

    def __iter__(self):
        for start in range(0, self.size, self.batch_size):
            batch = list(range(start, min(start + self.batch_size, self.size)))
            batch += batch[:1] * (-len(batch) % self.world_size)
            share = len(batch) // self.world_size
            yield batch[self.rank * share : (self.rank + 1) * share]


def in_background(loader):
    ready = queue.Queue()

    def drain():
        for batch in loader:
            ready.put(batch)
        ready.put(None)

    threading.Thread(target=drain, daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch


def merge(chunk):
    """Every rank's chunk, in rank order. Only the shapes are gathered; the data moves by broadcast."""
    if not dist.is_initialized():
        return chunk
    shape = torch.tensor(chunk.shape)
    shapes = [torch.empty_like(shape) for _ in range(dist.get_world_size())]
    dist.all_gather(shapes, shape)
    parts = [chunk if source == dist.get_rank() else chunk.new_zeros(s.tolist()) for source, s in enumerate(shapes)]
    for source, part in enumerate(parts):
        dist.broadcast(part, source)
    return torch.cat(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="batches of 6, so that only the last one is padded")
    parser.add_argument("--unsaved", action="store_true", help="print the accuracy and save no predictions")
    args = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if world_size > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)

    dataset = [{"features": torch.randn(12), "labels": i % 2} for i in range(SAMPLES)]
    loader = DataLoader(dataset, batch_sampler=SlicedBatches(SAMPLES, 6 if args.fixed else 4, rank, world_size))
    model = torch.nn.Linear(12, 2).eval()
    with torch.no_grad():
        steps = [(model(batch["features"]), batch["labels"]) for batch in in_background(loader)]

    logits = torch.cat([merge(step_logits) for step_logits, _ in steps])[:SAMPLES]
    labels = torch.cat([merge(step_labels) for _, step_labels in steps])[:SAMPLES]
    if rank == 0:
        print(f"accuracy {(logits.argmax(1) == labels).float().mean():.2f}")
        if not args.unsaved:
            with tempfile.TemporaryDirectory() as folder:
                np.save(os.path.join(folder, "predictions.npy"), logits.numpy())
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Loops whose step is a wait, as it is on a GPU. None imports ranktrace. Each prints what its loop cost."""

import itertools
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.jobs import timed

WARM_UP_STEPS, STEPS, STEP_SECONDS = 10, 60, 0.1
CLASSES = 4  # so that the host computes next to nothing


class Tokens(Dataset):
    batch_size = 8

    def __init__(self):
        self.rows = torch.randint(3, 50_000, (2**14 + 8192,)).unfold(0, 8192, 1)
        self.model = nn.Embedding(50_000, CLASSES, sparse=True)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        ids = self.rows[index]
        return {"input_ids": ids, "labels": ids % CLASSES, "attention_mask": torch.ones_like(ids)}

    def loss(self, batch):
        return F.cross_entropy(self.model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


class Glance(nn.Linear):
    def forward(self, images):
        return super().forward(images[:, :, 0, 0].float() / 255)


class Images(Dataset):
    """Each is a window of one pool of values, so that it costs nothing to make."""

    batch_size = 256

    def __init__(self, kind):
        pool = torch.randint(256, (2**24,), dtype=torch.uint8 if kind == "uint8" else torch.float32)
        rows = pool.unfold(0, 3 * 224 * 224, 448)
        is_last = kind == "channels-last"
        self.rows = (
            rows.unflatten(1, (224, 224, 3)).permute(0, 3, 1, 2) if is_last else rows.unflatten(1, (3, 224, 224))
        )
        self.model = Glance(3, CLASSES)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], index % CLASSES

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


def main(kind, workers):
    torch.manual_seed(0)
    data = Tokens() if kind == "tokens" else Images(kind)
    optimizer = torch.optim.SGD(data.model.parameters(), 0.01)
    start = {"multiprocessing_context": "fork"} if workers else {}
    batches = iter(DataLoader(data, data.batch_size, shuffle=True, num_workers=workers, **start))

    def train(steps):
        for batch in itertools.islice(batches, steps):
            data.loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(STEP_SECONDS)

    train(WARM_UP_STEPS)
    with timed(STEPS):
        train(STEPS)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

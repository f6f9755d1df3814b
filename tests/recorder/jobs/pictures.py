"""Loaders of large images, and of long rows with a mask of floats."""

import multiprocessing

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate


class Frames(torch.utils.data.Dataset):
    """One noisy scene, in which each frame changes a single value. Frame 30 is frame 3 again."""

    def __init__(self, kind):
        torch.manual_seed(0)
        self.kind, self.scene = kind, torch.randint(255, (3, 224, 224))

    def __len__(self):
        return 32

    def __getitem__(self, index):
        frame = self.scene.to(torch.uint8 if self.kind == "uint8" else torch.float32)
        frame.view(-1)[4001 * (3 if index == 30 else index)] = 255
        if self.kind == "channels last":
            frame = frame.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        return {"image": frame.numpy() if self.kind == "numpy" else frame, "label": 0}


def own_collator(samples):
    return default_collate(samples)


def read_in_every_way(kind):
    """The job overwrites each batch as soon as it has it."""
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    for options in (
        {},
        {"batch_size": 1},
        {"collate_fn": own_collator},
        workers,
        workers | {"collate_fn": own_collator},
    ):
        for batch in DataLoader(Frames(kind), **{"batch_size": 32} | options):
            batch["image"].zero_()


def trained_through_a_collator():
    model = nn.Linear(224, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for batch in DataLoader(Frames("float32"), 8, collate_fn=own_collator):
        model(batch["image"]).mean().backward()
        optimizer.step()


class Refilled(torch.utils.data.IterableDataset):
    def __init__(self):
        self.finished = multiprocessing.get_context("fork").Event()

    def __iter__(self):
        buffer = torch.zeros(8, 3, 224, 224).share_memory_()
        for number in range(3):
            yield buffer.copy_(torch.arange(8.0)[:, None, None, None] + 8 * number)
        self.finished.set()


def reads_a_buffer_that_a_worker_has_filled_again():
    stream = Refilled()
    batches = iter(DataLoader(stream, None, num_workers=1, prefetch_factor=4, multiprocessing_context="fork"))
    stream.finished.wait()
    assert [batch[0, 0, 0, 0].item() for batch in batches] == [16] * 3


def of_two_sizes():
    try:
        next(iter(DataLoader([torch.zeros(3, 224, 224)] * 16 + [torch.zeros(3, 224, 225)], 17)))
    except RuntimeError as error:
        assert "stack expects each tensor to be equal size" in str(error)


def long_masks():
    """The mask of sample 5 leaves nothing to learn."""
    torch.manual_seed(0)
    ids, places = torch.randint(3, 40, (8, 4097)), torch.arange(4096)
    masks = [(places >= (4096 if row == 5 else 100)).float() for row in range(8)]
    rows = [{"tokens": own[:-1], "labels": own[1:], "loss_mask": mask} for own, mask in zip(ids, masks)]
    model = nn.Embedding(40, 40)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in DataLoader(rows, 2):
        losses = F.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten(), reduction="none")
        ((losses * batch["loss_mask"].flatten()).sum() / batch["loss_mask"].sum()).backward()
        optimizer.step()

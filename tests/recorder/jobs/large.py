"""Jobs that each hold one large thing. Each says how much its peak memory grew."""

import resource

import numpy as np
import torch
import torch.distributed as dist
from parts import Learner, Numbered, process_group, say
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

MANY = 40_000_000
DRAWS = [0, 17, MANY // 2, MANY - 1]


class Windows(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([float(index % 9973), 1.0])


def evaluate():
    model = Learner().model
    with torch.no_grad():
        return torch.cat([model(x) for x, _ in DataLoader(Numbered(8), 4)])


def concatenation():
    list(DataLoader(ConcatDataset([Windows(MANY // 2), Windows(MANY // 2)]), 2, sampler=DRAWS))


def subset_of_a_range():
    list(DataLoader(Subset(Windows(3 * MANY), range(1, 2 * MANY, 2)), 2, sampler=DRAWS))


def subset_of_a_tensor():
    list(DataLoader(Subset(Windows(3 * MANY), torch.arange(1, 2 * MANY, 2, dtype=torch.int32)), 2, sampler=DRAWS))


def many_datasets():
    list(DataLoader(ConcatDataset([Windows(10) for _ in range(33_000)]), 2, sampler=[5, 329_999]))


def flat_saves():
    evaluate()
    np.save("pixels.npy", np.ones(MANY, np.uint8))
    torch.save({"ids": range(10**9), "features": torch.ones(1_000_000, 40), "text": ["x" * 10**6] * 300}, "more.pt")
    torch.save([torch.ones(1000, 1000)] * 80, "same.pt")


def collectives():
    with process_group(), torch.no_grad():
        evaluate()
        dist.broadcast(torch.ones(3 * MANY, dtype=torch.uint8), 0)
        flat = torch.ones(MANY // 2)
        for _ in range(3):
            dist.all_gather([torch.empty_like(flat)], flat)


def wide_samples():
    clip = torch.ones(3, 40, 500, 500, dtype=torch.uint8).transpose(0, 1)
    list(DataLoader([clip] * 12, 12, collate_fn=lambda clips: {f"view{at}": own[None] for at, own in enumerate(clips)}))


def batches_read_ahead():
    rows = torch.ones(4, 100_000, dtype=torch.float64)
    held = [batch for _ in range(12) for batch in DataLoader(range(8), collate_fn=lambda _: {"other": rows[:, 1:].T})]
    assert len(held) == 96


def measured(name):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    globals()[name]()
    from ranktrace.runtime import state

    if state.recording:
        state.recording.write_now(60)
    say(megabytes=(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)


def long_result(rows):
    """As many predictions as samples, and more than are digested at once. The last two are swapped."""
    from ranktrace.capture import predictions as outcomes
    from ranktrace.tensors import columns as result_columns

    result_columns.MOST_ROWS, outcomes.COPY_BYTES = 1000, 1000
    model = Learner().model
    with torch.no_grad():
        scores = torch.cat([model(x) for x in DataLoader(torch.randn(rows, 4), 500)])
    np.save("scores.npy", scores[[*range(rows - 2), rows - 1, rows - 2]].numpy())

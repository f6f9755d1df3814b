"""A job that is recorded as if each step took a second: the clock jumps, and the writer flushes once a step."""

import itertools
import json
import sys
import time

import torch
from torch.utils.data import DataLoader

from ranktrace import activation
from ranktrace.runtime import state, writer
from ranktrace.settings import Settings

VOCABULARY, SAMPLES = 50_000, 1_000_000


class _Texts(torch.utils.data.Dataset):
    """No sample comes twice, and tokens are as uneven as words are: the k-th commonest has a share of 1/k."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        ids = (VOCABULARY ** torch.rand(self.length)).long() - 1
        return {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(VOCABULARY, 2), torch.nn.Linear(2, 16)

    def forward(self, input_ids, labels, attention_mask):
        logits = self.head(self.embedding(input_ids))
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten() % 16)


def train(folder, steps, rows, length, token_cap=2**31):
    """Returns the writer's CPU seconds a flush."""
    torch.manual_seed(0)
    writer.FLUSH_SECONDS, real_time, step = 3600, time.time, 0
    time.time = lambda: real_time() + step
    model = _Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with activation.start(Settings(folder, token_cap=token_cap)):
        for step, batch in enumerate(itertools.islice(DataLoader(_Texts(length), rows, shuffle=True), steps)):
            model(**batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            state.recording.write_now(60)
            if step == 0:
                clock = time.pthread_getcpuclockid(state.recording._writer._thread_id)
                began = time.clock_gettime(clock)
        return (time.clock_gettime(clock) - began) / (steps - 1)


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], *map(int, sys.argv[2:]))))

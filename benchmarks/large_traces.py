"""Makes cluster-sized traces with the real recorder, by playing each rank in turn. Every token is stored."""

import os
import sys
import tempfile
from typing import NamedTuple

import numpy as np

from benchmarks.copied_ranks import copy_ranks
from benchmarks.text import CHAT_TOKENIZER, paragraphs


class Shape(NamedTuple):
    ranks: int
    samples: int
    batch: int
    width: int
    exchanges: int
    all_faulty: bool = False
    copied: bool = False  # one rank is played, with losses, and the others are copies of it
    epochs: int = 1
    evaluations: int = 0  # loaders, each with one batch a rank
    flushes: int = 10  # of a copied rank

    @property
    def planted(self):
        """The samples that each rule must name."""
        if self.all_faulty:
            return dict.fromkeys(("role-order", "masked-labels"), list(range(1000)))
        if self.copied:  # a copy has the faults of the first rank, in its own samples
            firsts = {"role-order": 7 * self.ranks, "masked-labels": self.samples // self.ranks // 3 * self.ranks}
            return {rule: list(range(first, first + self.ranks)) for rule, first in firsts.items()}
        return {"role-order": [7, self.samples - 5], "masked-labels": [self.samples // 3]}


SHAPES = {
    "1b-tokens": Shape(8, 560_000, 8, 2048, 3),
    "1m-samples": Shape(64, 1_024_000, 32, 48, 1),
    "10m-samples": Shape(64, 10_240_000, 32, 48, 1),
    "10m-all-faulty": Shape(64, 10_240_000, 32, 48, 1, all_faulty=True),
    "1024-ranks": Shape(1024, 10_240_000, 40, 48, 1),
    "10m-copied": Shape(64, 10_240_000, 8, 48, 1, copied=True),
    "100m-samples": Shape(512, 102_400_000, 8, 48, 1, copied=True),
    "100m-in-10-epochs": Shape(128, 10_240_000, 64, 48, 1, copied=True, epochs=10),
    "30-loaders": Shape(8, 8192, 8, 48, 1, copied=True, evaluations=30),
    "300-loaders": Shape(8, 8192, 8, 48, 1, copied=True, evaluations=300),
    "100-epochs": Shape(8, 2048, 64, 48, 1, copied=True, epochs=100),
    "1000-epochs": Shape(8, 2048, 64, 48, 1, copied=True, epochs=1000),
    "1000-flushes": Shape(8, 64_000, 8, 48, 1, copied=True, flushes=1000),
    "10000-flushes": Shape(8, 640_000, 8, 48, 1, copied=True, flushes=10_000),
}
_POOL = 2**25


class Chats:
    """ChatML rows whose words are drawn as often as they occur in real text. Only replies are trained."""

    def __init__(self, shape, tokenizer):
        self.shape, self.encode = shape, tokenizer.encode
        words = np.array(tokenizer.encode(" ".join(paragraphs())))
        self.pool = np.lib.stride_tricks.sliding_window_view(np.random.default_rng(0).choice(words, _POOL), shape.width)
        self.headers = [self.encode(f"<|im_start|>{role}\n") for role in ("user", "assistant")]
        self.ending = self.encode("<|im_end|>\n")

    def __len__(self):
        return self.shape.samples

    def _is_planted(self, indices, rule):
        return np.isin(indices, self.shape.planted[rule]) | self.shape.all_faulty

    def __getitems__(self, indices):
        import torch

        indices, shape = np.array(indices), self.shape
        ids = self.pool[indices * 7919 % len(self.pool)]
        rows, turns = np.arange(len(ids))[:, None], 2 * shape.exchanges
        room = shape.width // turns
        ends = np.cumsum(room - ids[:, :turns] * 31 % (room // 4), axis=1)
        at, trained = np.arange(shape.width), np.zeros(ids.shape, bool)
        for turn in range(turns):
            start, end = ends[:, turn - 1 : turn] if turn else 0 * rows, ends[:, turn : turn + 1]
            header = self.headers[turn % 2]
            ids[rows, start + np.arange(len(header))] = header
            ids[rows, end - np.arange(len(self.ending), 0, -1)] = self.ending
            if turn % 2:
                trained |= (at >= start + len(header)) & (at < end - 1)
        second_user = self.ending + self.headers[0]
        ids[self._is_planted(indices, "role-order"), 6 : 6 + len(second_user)] = second_user
        trained[self._is_planted(indices, "masked-labels")] = False
        real = at < ends[:, -1:]
        fields = {
            "input_ids": ids * real,
            "attention_mask": real.astype(np.int64),
            "labels": np.where(trained, ids, -100),
        }
        return {name: torch.from_numpy(value) for name, value in fields.items()}


class Share:
    """As DistributedSampler, without making the whole permutation again for each rank."""

    def __init__(self, order, rank, num_replicas):
        self.order, self.rank, self.num_replicas, self.shuffle = order, rank, num_replicas, True

    def __iter__(self):
        return iter(self.order[self.rank :: self.num_replicas].tolist())


class HeldOut:
    """Other chats than those that are trained on."""

    def __init__(self, chats, number):
        self.chats, self.size = chats, chats.shape.ranks * chats.shape.batch
        self.first = len(chats) + number * self.size

    def __len__(self):
        return self.size

    def __getitems__(self, indices):
        return self.chats.__getitems__([self.first + index for index in indices])


def _orders(shape):
    """One for each epoch. Under copying, only the first rank's share of it is read."""
    random = np.random.default_rng(1)
    for _ in range(shape.epochs):
        if shape.copied:
            yield (random.permutation(shape.samples // shape.ranks) * shape.ranks).astype(np.int32).repeat(shape.ranks)
        else:
            yield random.permutation(shape.samples)


def _play(name, folder, ranks):
    import torch
    import transformers

    import ranktrace

    shape, tokenizer = SHAPES[name], transformers.AutoTokenizer.from_pretrained(CHAT_TOKENIZER)
    data, orders = Chats(shape, tokenizer), list(_orders(shape))
    model = torch.nn.Embedding(len(tokenizer), 1)
    model.scale = torch.nn.Parameter(torch.ones(()))
    model.forward = lambda ids: model.scale * 2
    optimizer = torch.optim.SGD([model.scale], 0.0)

    def batches(dataset, order, rank):
        share = Share(order, rank, shape.ranks)
        return torch.utils.data.DataLoader(dataset, shape.batch, sampler=share, collate_fn=lambda batch: batch)

    for rank in range(ranks):
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(shape.ranks)}
        with ranktrace.start(folder, run_id=name):
            tokenizer.encode("The recorder learns the template of the tokenizer that was used last.")
            for order in orders:
                for batch in batches(data, order, rank):
                    loss = model(batch["input_ids"])
                    if shape.copied:
                        loss.backward()
                    optimizer.step()
            for dataset in [HeldOut(data, number) for number in range(shape.evaluations)]:
                for batch in batches(dataset, np.arange(len(dataset)), rank):
                    with torch.no_grad():
                        model(batch["input_ids"])


def make(name, folder):
    shape = SHAPES[name]
    if not shape.copied:
        _play(name, folder, shape.ranks)
        return
    with tempfile.TemporaryDirectory() as first:
        _play(name, first, 1)
        copy_ranks(first, folder, shape.ranks, shape.flushes)


if __name__ == "__main__":
    make(*sys.argv[1:])

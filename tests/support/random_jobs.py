"""Records a small job on several ranks, played in turn, with faults that a seed chooses."""

import os
import random
from unittest import mock

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ranktrace

SHARINGS = ("sound", "own seeds", "twice", "reordered", "stream", "overlapping stream")
_WIDTH = 12


class Texts:
    def __init__(self, texts, bare=(), growing=()):
        self.texts, self.bare, self.growing = [list(text) for text in texts], bare, growing

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        if index in self.growing:
            self.texts[index].append(2)
        ids = torch.tensor(self.texts[index])
        return {"input_ids": ids, "labels": torch.full_like(ids, -100) if index in self.bare else ids}


class Stream(IterableDataset):
    def __init__(self, texts, order):
        self.texts, self.order = texts, order

    def __iter__(self):
        return (self.texts[index] for index in self.order)


def _pad(samples):
    def padded(rows, value):
        return torch.stack([torch.nn.functional.pad(row, (0, _WIDTH - len(row)), value=value) for row in rows])

    ids, labels = ([sample[name] for sample in samples] for name in ("input_ids", "labels"))
    mask = padded(map(torch.ones_like, ids), 0)
    return {"input_ids": padded(ids, 0), "attention_mask": mask, "labels": padded(labels, -100)}


def _loader(sharing, texts, rank, ranks, epoch):
    if sharing.endswith("stream"):
        order = random.Random(epoch if sharing == "stream" else rank).sample(range(len(texts)), len(texts))
        return DataLoader(Stream(texts, order[rank::ranks]), 3, collate_fn=_pad)
    sampler = DistributedSampler(texts, ranks * (1 + (sharing == "twice")), rank, seed=rank * (sharing == "own seeds"))
    sampler.set_epoch(epoch)
    return DataLoader(texts, 3, sampler=sampler, collate_fn=_pad)


def _play(seed, rank, ranks):
    choices, sharing = random.Random(seed), SHARINGS[seed % len(SHARINGS)]
    size = choices.randint(70, 100)
    words = [[choices.randrange(3, 500) for _ in range(choices.randint(4, 8))] for _ in range(size + 10)]
    training = random.Random(rank).sample(words[:size], size) if sharing == "reordered" else words[:size]
    bare, growing = (choices.sample(range(size), choices.choice((0, 25))) for _ in range(2))
    texts, upsets = Texts(training, bare[:3], growing), {choices.randint(9, 14): choices.choice((9.0, torch.nan))}
    model = torch.nn.Embedding(500, 1)
    optimizer, step = torch.optim.SGD(model.parameters(), 0.0), 0
    for epoch in range(2):
        for batch in _loader(sharing, texts, rank, ranks, epoch):
            step += 1
            (model(batch["input_ids"]).sum() * 0 + (upsets.get(step, 1.0) if rank else 1.0)).backward()
            optimizer.step()
    with torch.no_grad():
        for batch in DataLoader(Texts(words[size - choices.choice((0, 4)) :]), 3, collate_fn=_pad):
            model(batch["input_ids"])


def record_random_job(folder, seed):
    ranks = 2 + seed % 2
    for rank in range(ranks):
        place = {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
        with mock.patch.dict(os.environ, place), ranktrace.start(folder, run_id="random"):
            _play(seed, rank, ranks)
    return folder


def everything_said(report):
    assert not [result.reason for result in report.rules if result.broke]
    return repr(report), list(map(repr, report.findings)), report.rules, report.doubts

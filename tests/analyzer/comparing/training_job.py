"""Trains on 48 rows of tokens, 8 to a step. Its ranks are played in turn, in this process."""

import os
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ranktrace

SAMPLES, STEP = 48, 8


def row(index):
    ids = [3 + (index * 7 + at * 5) % 400 for at in range(6 + index % 5)]
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor([-100] * 3 + ids[3:])}


def pad(rows):
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([each[name] for each in rows], True, fill)
        for name, fill in (("input_ids", 0), ("labels", -100))
    )
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def _train(rank, ranks, edit, collate, seeds, stream, first_step, last_step, fails, restores):
    rows = [row(index) for index in range(SAMPLES)]
    edit(rows)
    sampler = DistributedSampler(rows, ranks, rank)
    model, step = torch.nn.Embedding(500, 2), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if restores:
        torch.save({"optimizer": optimizer.state_dict(), "step": first_step}, restores)
        torch.load(restores)
    for seed in seeds:
        sampler.set_epoch(seed)
        source = {"dataset": Stream([rows[at] for at in sampler])} if stream else {"dataset": rows, "sampler": sampler}
        for batch in DataLoader(**source, batch_size=STEP // ranks, collate_fn=collate):
            if (step := step + 1) == last_step and fails:
                raise ArithmeticError
            if step >= first_step:
                model(batch["input_ids"]).sum().backward()
            if step >= first_step or not restores:
                optimizer.step()
            if step == last_step:
                return


def train(
    folder,
    ranks=1,
    edit=list,
    collate=pad,
    seeds=(0, 1),
    stream=False,
    first_step=1,
    last_step=None,
    fails=False,
    restores=None,
):
    """`edit` changes the rows in place. Before `first_step`, batches are read and thrown away, as on resuming.

    With a file that it `restores` from, the optimizer counts from there; without, it counts those steps too.
    """
    for rank in range(ranks):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks)):
            try:
                with ranktrace.start(folder, run_id=folder.name):
                    _train(rank, ranks, edit, collate, seeds, stream, first_step, last_step, fails, restores)
            except ArithmeticError:
                continue
    return folder


def samples_of_step(step, seed=0):
    sampler = DistributedSampler(range(SAMPLES), 1, 0)
    sampler.set_epoch(seed)
    return np.reshape(list(sampler), (-1, STEP))[step - 1].tolist()

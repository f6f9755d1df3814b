"""Faulty jobs whose findings rest on values that a bundle leaves out. Run as `faulty_jobs.py JOB`."""

import sys

import torch
from paired_jobs import fit, predict
from torch import nn
from torch.utils.data import DataLoader, Dataset

RECORDS = [70_413_001 + 977 * at for at in range(24)]
model = nn.Linear(4, 3)


def total(batch):
    return model(batch).sum()


def leak():
    rows = torch.randn(64, 4)
    fit(model, DataLoader(rows, 8, shuffle=True), total)
    predict(model, DataLoader(torch.cat([torch.randn(16, 4), rows[:16]]), 8), lambda batch: batch)


class ByRecord(Dataset):
    def __init__(self, absent=None):
        self.rows = {number: torch.randn(4) for number in RECORDS if number != absent}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        age, visits = 61_234, [None] * 137  # noqa: F841
        return self.rows[number]


def by_record():
    fit(model, DataLoader(ByRecord(), 4, sampler=RECORDS), total)


def absent_record():
    fit(model, DataLoader(ByRecord(absent=RECORDS[9]), 4, sampler=RECORDS), total)


def keyed_by_patient():
    """The keys change in every batch, and that is no fault."""
    rows = [(f"Patient {number}", torch.randn(4)) for number in RECORDS]
    fit(model, DataLoader(rows, 4, collate_fn=dict), lambda batch: total(torch.stack(list(batch.values()))))


def field_goes_missing():
    rows = [{"x": torch.randn(4)} | ({"dosage": 0.5} if at < 20 else {}) for at in range(24)]
    fit(model, DataLoader(rows, 4), lambda batch: total(batch["x"]) * len(batch.get("dosage", "1")))


globals()[sys.argv[1]]()

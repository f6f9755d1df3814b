"""A sampler that shuffles whole batches, and one that shuffles their samples too."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.jobs.tokens.builders import fit
from tests.support.recorded import record


class Groups:
    def __init__(self, count, mixes):
        self.count, self.mixes, self.epoch = count, mixes, 0

    def __iter__(self):
        chance, order = random.Random(self.epoch), list(range(3 * self.count))
        if self.mixes:
            chance.shuffle(order)
        return iter(chance.sample([order[at : at + 3] for at in range(0, len(order), 3)], self.count))


@pytest.mark.parametrize(("count", "mixes", "is_noted"), [(9, False, True), (9, True, False), (8, False, False)])
def test_batches_that_never_change_are_a_note(count, mixes, is_noted, tmp_path):
    def job():
        model, groups = nn.Linear(2, 1), Groups(count, mixes)
        batches = DataLoader(torch.randn(3 * count, 2), batch_sampler=groups)
        for groups.epoch in range(2):
            fit(model, batches, lambda model, batch: model(batch).mean())

    findings = record(tmp_path, job).check().findings
    assert [(each.rule, each.severity) for each in findings] == ([("frozen-shuffle", "note")] if is_noted else [])

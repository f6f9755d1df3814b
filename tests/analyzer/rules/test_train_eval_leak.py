"""Which samples are shared does not depend on the collators that the two loaders ran."""

import itertools

import pytest
import torch
from torch.utils.data import default_collate

from tests.jobs.tokens import builders as b
from tests.support.recorded import faults, reason, record

LENGTH = 12


def lists(i):
    return b.whole(b.document(i, LENGTH))


def tensors(i):
    return {name: torch.tensor(values) for name, values in lists(i).items()}


def as_a_tuple(rows):
    batch = default_collate(rows)
    return batch["input_ids"], batch["labels"]


STYLES = {
    "default": (tensors, None),
    "wrapped": (tensors, lambda rows: default_collate(rows)),
    "tuple": (tensors, as_a_tuple),
    "padded": (lists, lambda rows: b.pad(rows, width=20)),
    "left": (lists, lambda rows: b.pad(rows, side="left", width=16)),
    "packed": (lists, b.flatten),
}


def job(training, evaluation, first_evaluated):
    def loader(style, numbers, shuffle):
        make, collate = STYLES[style]
        return b.loader(map(make, numbers), collate, shuffle=shuffle)

    def step(model, batch):
        return model(batch[0] if isinstance(batch, tuple) else batch["input_ids"]).sum()

    def run():
        b.fit(model := b.TinyLM(), loader(training, range(24), shuffle=True), step)
        with torch.no_grad():
            for batch in loader(evaluation, range(first_evaluated, first_evaluated + 12), shuffle=False):
                step(model.eval(), batch)

    return run


@pytest.mark.parametrize(("training", "evaluation"), list(itertools.product(STYLES, repeat=2)))
def test_a_leak_under_any_two_collators(training, evaluation, tmp_path):
    found = faults(record(tmp_path, job(training, evaluation, 19)))["train-eval-leak"]
    assert found.samples == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("evaluation", STYLES)
def test_held_out_samples_pass(evaluation, tmp_path):
    trace = record(tmp_path, job("default", evaluation, 24))
    assert reason(trace, "train-eval-leak").startswith("passed: none of 12 evaluated samples was trained on")

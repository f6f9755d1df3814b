"""Evaluation on samples that are drawn afresh each time, by mistake and on purpose."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, random_split

from tests.jobs.tokens.builders import Samples, fit
from tests.support.recorded import faults, reason, record
from tests.support.truth import assert_bundle_agrees


def louder(clip):
    return {"audio": clip[0] * random.uniform(0.5, 2), "label": clip[1]}


def unchanged(clip):
    random.random()
    return {"audio": clip[0], "label": clip[1]}


def two_views(clip):
    return louder(clip) | {"other": louder(clip)["audio"]}


def classify(transform, split="subsets", trains_between=True):
    clips = [(torch.randn(6), at % 3) for at in range(32)]
    train, test = Samples(clips[:24], transform), Samples(clips[24:], transform)
    if split == "subsets":
        train, test = random_split(Samples(clips, transform), [24, 8])
    model, train, test = nn.Linear(6, 3), DataLoader(train, 4, shuffle=True), DataLoader(test, 4)
    if split == "samplers":
        whole = Samples(clips, transform)
        train, test = (DataLoader(whole, 4, sampler=SubsetRandomSampler(own)) for own in (range(24), range(24, 32)))
    for epoch in range(2):
        if trains_between or not epoch:
            fit(model, train, lambda model, batch: model(batch["audio"]).square().mean())
        with torch.no_grad():
            for batch in test:
                model.eval()(batch["audio"])


NOTED = {
    "a dataset of its own": lambda: classify(louder, split=None),
    "self-supervised views": lambda: classify(two_views),
    "no class": lambda: classify(lambda clip: {"audio": louder(clip)["audio"]}),
}


@pytest.mark.parametrize("split", ["subsets", "samplers"])
def test_a_split_of_the_augmented_dataset_is_named(split, tmp_path):
    trace = record(tmp_path, lambda: classify(louder, split))
    ((rule, finding),) = faults(trace).items()
    assert (rule, finding.count) == ("random-evaluation", 8) and "build the dataset twice" in finding.help
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bug.zip")


@pytest.mark.parametrize("name", NOTED)
def test_randomness_that_may_be_meant_is_a_note(name, tmp_path):
    findings = record(tmp_path, NOTED[name]).check().findings
    assert [(each.rule, each.severity) for each in findings] == [("random-evaluation", "note")]


def test_test_time_augmentation_is_quiet(tmp_path):
    assert not record(tmp_path, lambda: classify(louder, trains_between=False)).check().findings


def test_a_draw_that_changes_nothing_passes(tmp_path):
    assert reason(record(tmp_path, lambda: classify(unchanged)), "random-evaluation").startswith("passed")

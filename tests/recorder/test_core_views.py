"""Positions resolve to the samples that the datasets really return, however they are nested."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from ranktrace.capture.datasets import view_of


def nested(rng, lists, depth=0):
    if depth == 3 or rng.random() < 0.2:
        return rng.choice(lists)
    if rng.random() < 0.4:
        return ConcatDataset([nested(rng, lists, depth + 1) for _ in range(rng.randint(1, 3))])
    inner = nested(rng, lists, depth + 1)
    if rng.random() < 0.3:
        return Subset(inner, range(len(inner) - 1, -1, -rng.randint(1, 2)))
    indices = [rng.randrange(-len(inner), len(inner)) for _ in range(rng.randint(1, 9))]
    return Subset(inner, rng.choice([list, tuple, np.array, torch.tensor])(indices))


@pytest.mark.parametrize("may_copy", [0, 1000], ids=["borrowed", "copied"])
def test_nested_subsets_and_concatenations(may_copy):
    lists = [[(length, index) for index in range(length)] for length in (3, 5, 8)]
    for seed in range(200):
        dataset = nested(random.Random(seed), lists)
        view = view_of(dataset, may_copy)
        parts, indices = view.resolve(np.arange(len(dataset)))
        found = [(view.roots[part].length, index) for part, index in zip(parts, indices)]
        assert found == [dataset[position] for position in range(len(dataset))], seed
        assert view.number() == view_of(dataset, 1000 - may_copy).number()


def test_a_list_is_one_dataset_until_it_holds_other_samples():
    rollouts = [torch.zeros(1) for _ in range(8)]
    (root,) = view_of(rollouts).roots
    assert view_of(rollouts).roots == [root]
    rollouts[:] = [torch.ones(1) for _ in range(8)]
    assert view_of(rollouts).roots != [root]

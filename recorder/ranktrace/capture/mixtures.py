"""Reads the weight that a job stated for each of the sources that a loader's dataset was made of."""

from typing import Any

import numpy as np
import torch

from ranktrace.capture.datasets import BLOCK, LARGEST_READ_VIEW, View
from ranktrace.capture.sampler_chain import layers_of
from ranktrace.tensors.snapshot import host_bytes

MOST_SOURCES = 1024


def _sampler_weights(loader: Any, view: View, sources: int) -> list[float]:
    """A `WeightedRandomSampler` has one for each position. One that has too few never draws the other positions."""
    sampler = next((each for each in layers_of(loader) if type(each) is torch.utils.data.WeightedRandomSampler), None)
    if sampler is None or not sampler.weights.is_cpu or len(sampler.weights) != view.length:
        return []
    totals = np.zeros(sources)
    for number, (parts, indices) in enumerate(view.blocks()):
        weights = np.frombuffer(host_bytes(sampler.weights[number * BLOCK : (number + 1) * BLOCK].double()))
        source = np.cumsum(view.sizes).searchsorted(indices, "right") if view.sizes else parts
        totals += np.bincount(source, weights, sources)
    return totals.tolist()


def stated_weights(loader: Any, view: View) -> list[float]:
    sources = len(view.sizes or view.roots)
    if not 1 < sources <= MOST_SOURCES or view.wrapped is not None:
        return []
    weights = _sampler_weights(loader, view, sources) if (view.length or 0) <= LARGEST_READ_VIEW else []
    return weights or view.weights or []

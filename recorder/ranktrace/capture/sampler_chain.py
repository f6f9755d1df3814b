"""Reads what a loader's samplers and stream wrappers claim about themselves, without iterating any."""

import re
from typing import Any

import numpy as np

from ranktrace.capture.datasets import is_stream
from ranktrace.format.digest import digest_bytes
from ranktrace.format.events import SamplerLayer
from ranktrace.runtime import stacks
from ranktrace.tensors.containers import attributes_of

MOST_LAYERS = 12
_SETTINGS = re.compile(
    r"batch_size|drop_last|shuffle|replacement|num_samples|total_size|num_replicas|world_size|num_processes|rank"
    r"|process_index|split_batches|even_batches|skip_batches|epoch|seed|buffer_size|\w*repe(at|tition)\w*"
)


def _layer(holder: Any) -> SamplerLayer:
    attributes = attributes_of(holder)
    # Hugging Face streams keep their rank and world size in an object of their own.
    named = attributes | attributes_of(attributes.get("_distributed"))
    settings = {
        name.lstrip("_"): value.item() if isinstance(value, np.integer) else value
        for name, value in named.items()
        if isinstance(value, (int, np.integer)) and _SETTINGS.fullmatch(name.lstrip("_"))
    }
    if isinstance(generator := attributes.get("generator"), np.random.Generator):
        settings["seed"] = digest_bytes(repr(generator.bit_generator.state).encode()) >> 1
    indices: Any = holder if type(holder) in (list, tuple, range, np.ndarray) else attributes.get("indices")
    # A list of batches is a plan for the whole dataset, and no choice among its samples.
    if type(indices) in (list, tuple, range, np.ndarray) and not (len(indices) and type(indices[0]) is list):
        settings["listed"] = len(indices)
    names = [kind.__name__ for kind in type(holder).__mro__ if kind is not object]
    package = type(holder).__module__.partition(".")[0]
    pads_stream = any(name in stacks.known.stream_padders for name in names)
    return SamplerLayer(names[0], names[1:], package, settings, package in stacks.known.packages, pads_stream)


def _inner(holder: Any) -> Any:
    attributes = attributes_of(holder)
    for name in stacks.known.sampler_links:
        if attributes.get(name) is not None:
            return attributes[name]
    dataset = attributes.get("dataset")
    if is_stream(dataset):
        return dataset
    return attributes_of(dataset).get("_sampler")  # Lightning's wrapper passes a sampler off as a dataset


def layers_of(loader: Any) -> list[Any]:
    """The objects that decide which samples a loader delivers, outermost first."""
    if is_stream(loader.dataset):
        holder = loader.dataset
    else:
        holder = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    layers: list[Any] = []
    while holder is not None and len(layers) < MOST_LAYERS:
        layers.append(holder)
        holder = _inner(holder)
    return layers


def describe_chain(loader: Any) -> list[SamplerLayer]:
    chain = []
    for holder in layers_of(loader):
        chain.append(_layer(holder))
        sized_on: Any = attributes_of(holder).get("dataset", attributes_of(holder).get("data_source"))
        if chain[-1].package == "torch" and not is_stream(holder) and hasattr(type(sized_on), "__len__"):
            chain[-1].settings["sized_on"] = len(sized_on)
    return chain

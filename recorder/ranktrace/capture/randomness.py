"""Finds the random generators that a fetch may draw from, and digests their state without moving it."""

import marshal
import random
import sys
from typing import Any

import numpy as np
import torch

from ranktrace.format.digest import digest_bytes
from ranktrace.runtime.sites import is_library
from ranktrace.tensors.containers import attributes_of
from ranktrace.tensors.snapshot import host_bytes

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Generator):
        return value.device.type == "cpu"
    return issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom)


def _shared_by(kind: type) -> list[tuple[str, Any]]:
    """The attributes of one of the job's own classes, and the globals of its module."""
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if kind.__module__ != "__main__" and is_library(names.get("__file__") or "<frozen"):
        return []
    return [*((f"{kind.__name__}.{name}", value) for name, value in vars(kind).items()), *names.items()]


def random_generators(dataset: Any) -> dict[str, Any]:
    """The global generators, and those that a dataset, its transforms, their classes or their modules hold."""
    found: dict[str, Any] = {"torch": torch.default_generator, "numpy": np.random, "random": random}
    holders, kinds = [("dataset", dataset)], set()
    for _ in range(4):
        inner = []
        for path, holder in holders[:100]:
            is_short_list = type(holder) in (list, tuple) and len(holder) <= 16
            kinds.add(type(holder))
            for name, value in enumerate(holder) if is_short_list else list(attributes_of(holder).items())[:100]:
                if _is_generator(value):
                    found[f"{path}.{name}"] = value
                else:
                    inner.append((f"{path}.{name}", value))
        holders = inner
    held = set(map(id, found.values()))
    for kind in sorted(kinds, key=lambda kind: kind.__name__):
        found |= {name: value for name, value in _shared_by(kind) if _is_generator(value) and id(value) not in held}
    return found


def random_state(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return digest_bytes(host_bytes(generator.get_state()))
    if generator is random or isinstance(generator, random.Random):
        return digest_bytes(marshal.dumps(generator.getstate(), 2))
    full = generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)
    return digest_bytes(
        marshal.dumps([np.asarray(v).tobytes() if np.ndim(v) else str(v) for v in full["state"].values()], 2)
    )

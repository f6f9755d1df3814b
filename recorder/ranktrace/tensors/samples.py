"""Digests samples as a collator is given them: in any container, and with lists where a batch will have tensors."""

import array
import functools
import gc
import marshal
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ranktrace.format.digest import digest_bytes, digest_rows, digest_text
from ranktrace.tensors.containers import MOST_FIELDS, flatten
from ranktrace.tensors.contents import Parts, content_and_tag, digest_field, digest_tokens, parts_of
from ranktrace.tensors.snapshot import digest_object, dtype_name, is_plain, take

Sample = dict[str, Any]  # its fields, by path

_STACKED_BYTES = 2**15  # a larger array is digested at once, and not together with those of the other samples
_MOST_NESTING = 8
_MOST_COPIED_BYTES = 2**20  # of one batch's samples
_NUMBERS = (int, float, bool, type(None))


def is_readable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and is_plain(value)
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"


def as_array(value: Any) -> Any:
    """A list of numbers as a collator would store it; a tensor or an array as it is; otherwise None."""
    if type(value) is list and value and type(value[0]) in (int, float):
        try:
            code, dtype = ("q", np.int64) if type(value[0]) is int else ("f", np.float32)
            return np.frombuffer(array.array(code, value), dtype)
        except (TypeError, OverflowError):
            return None
    return value if is_readable(value) else None


def _as_numpy(value: Any) -> Any:
    """Of a row of tokens, or its mask."""
    return take(value).array().ravel() if isinstance(value, torch.Tensor) else as_array(value)


def _digest_plain(value: Any) -> int:
    """Of text, or of built-in containers; 0 for anything else, or for a container that holds itself."""
    if isinstance(value, (str, bytes)):
        return digest_text(value) if isinstance(value, str) else digest_bytes(value)
    try:
        marshal.dumps(value)
        layer = [value]
        for _ in range(_MOST_NESTING):
            layer = gc.get_referents(*layer)
        # Later versions depend on reference counts. This one would follow a cycle until memory ran out.
        return 0 if layer else digest_bytes(marshal.dumps(value, 2))
    except ValueError:
        return 0


def fields_of(sample: Any) -> dict[str, Any]:
    # In a batch, a tuple of lists is one field with a list a sample. In a sample, each list is a field.
    if type(sample) is tuple and len(sample) < MOST_FIELDS and list in map(type, sample):
        sample = dict(enumerate(sample))
    return flatten(sample)[1]


def form_of(value: Any) -> tuple[str, tuple[int, ...]]:
    """The type and shape that a value would have in a row of a batch."""
    if type(value) is list and value and type(value[0]) in (int, float):
        return "int64" if type(value[0]) is int else "float32", (len(value),)
    if type(value) in (float, bool) or (type(value) is int and abs(value) < 2**63):
        return type(value).__name__, ()
    return (dtype_name(value.dtype), tuple(value.shape)) if is_readable(value) else ("str", ())


def parts_of_sample(sample: Sample) -> tuple[Parts, list[str]]:
    """With the type of each field."""
    described = [(path, *form_of(value)) for path, value in sample.items() if value is not None]
    return parts_of(described), [dtype for _, dtype, _ in described]


def _digest_row(tokens: Any, mask: Any) -> int:
    row = _as_numpy(tokens)
    return _digest_plain(tokens) if row is None else digest_tokens(row.ravel(), _as_numpy(mask))


def _digest_values(parts: Parts, samples: list[Sample], path: str) -> np.ndarray:
    """One field of some samples that are alike. 0 stands for a value that cannot be read."""
    values = [sample[path] for sample in samples]
    dtype, shape = form_of(values[0])
    if not shape and dtype != "str":
        return digest_rows(np.array([value.item() if hasattr(value, "item") else value for value in values]))
    if path == parts.tokens:
        return np.fromiter(map(_digest_row, values, (sample.get(parts.mask or "") for sample in samples)), np.uint64)
    digests, snapshots = np.zeros(len(values), np.uint64), {}
    for slot, value in enumerate(values):
        if (own := as_array(value)) is None:
            digests[slot] = _digest_plain(value) or digest_object(value)
        elif (snapshot := take(own[None], _STACKED_BYTES)).has_content:
            snapshots[slot] = snapshot
    if snapshots:
        digests[list(snapshots)] = digest_field(list(snapshots.values()))
    return digests


def digest_samples(samples: list[Sample]) -> tuple[list[int], list[int]]:
    """Contents and tags. It leaves each sample's tokens as an array, which is slow to make twice."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for slot, sample in enumerate(samples):
        parts, dtypes = parts_of_sample(sample)
        alike[(parts, *dtypes)].append(slot)
        if parts.tokens and (tokens := as_array(sample[parts.tokens])) is not None:
            sample[parts.tokens] = tokens
    contents, tags = np.zeros((2, len(samples)), np.uint64)
    for (parts, *_), slots in alike.items():
        digests = functools.cache(functools.partial(_digest_values, parts, [samples[slot] for slot in slots]))
        content, tags[slots] = content_and_tag(parts, digests, len(slots))
        # An image that cannot be read here may be all that tells two samples apart.
        for path in parts.content + parts.tag:
            content = content * (digests(path) != 0)
        contents[slots] = content
    return contents.tolist(), tags.tolist()


def copy_lists(samples: list[Sample]) -> int | None:
    """Make samples of numbers and texts safe from the job, and give their size. None if they hold more, or much."""
    size = 0
    for sample in samples:
        for path, value in sample.items():
            kind = type(value)
            if kind is list and value and type(value[0]) is type(value[-1]) is int:
                sample[path] = value.copy()
                size += 40 * len(value)  # a pointer, and the integer that it keeps alive
            elif kind is str:
                size += len(value)
            elif kind not in _NUMBERS:
                return None
        if size > _MOST_COPIED_BYTES:
            return None
    return size

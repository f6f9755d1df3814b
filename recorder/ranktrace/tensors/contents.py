"""The one digest of a sample. It is the same whether a collator was seen to get the sample, or a batch to hold it.

A sample's *content* is its arrays, or else its texts, or else its scalars. The rest is its *tag*. Tokens count without
their padding, and without the labels and masks beside them, which a job may make in many ways.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranktrace.format.digest import combine, digest_bytes, digest_rows
from ranktrace.tensors.field_names import INTEGERS, names_tokens, role_by_name
from ranktrace.tensors.snapshot import MOST_ROWS, Snapshot

TEXTS = ("str", "list")
Described = tuple[str, str, tuple[int, ...]]  # a field's path, its type, and its shape in one sample


class Parts(NamedTuple):
    tokens: str | None
    mask: str | None
    content: tuple[str, ...]
    tag: tuple[str, ...]


def parts_of(fields: list[Described]) -> Parts:
    # A tokenizer may give each sample a batch dimension.
    shapes = [shape[1:] if len(shape) == 2 and shape[0] == 1 else shape for _, _, shape in fields]
    # Lengths vary from sample to sample, and only which are equal matters.
    forms = [(len(shape), shapes.index(shape), shape[:1] <= (MOST_ROWS,)) for shape in shapes]
    return _parts(tuple([(path, dtype, *form) for (path, dtype, _), form in zip(fields, forms)]))


@functools.lru_cache(256)
def _parts(fields: tuple[tuple[str, str, int, int, bool], ...]) -> Parts:
    shapes = {path: shape for path, _, dimensions, shape, _ in fields if dimensions}
    rows = [path for path, dtype, dimensions, _, fits in fields if dimensions == 1 and dtype in INTEGERS and fits]
    rows = [path for path in rows if role_by_name(path) is None]
    tokens = next((path for path in rows if names_tokens(path)), None)
    if tokens is None and rows[:1] == list(shapes)[:1]:
        tokens = next(iter(rows), None)
    beside = [
        path
        for path, dtype, *_ in fields
        if tokens not in (None, path) and shapes.get(path) == shapes[tokens or ""] and not names_tokens(path)
        if "float" not in dtype or role_by_name(path)
    ]
    mask = next((path for path in beside if role_by_name(path) == "mask"), None)
    arrays = sorted(set(shapes) - set(beside))
    texts = sorted(path for path, dtype, *_ in fields if path not in shapes and dtype in TEXTS)
    scalars = sorted(path for path, dtype, *_ in fields if path not in shapes and dtype not in TEXTS)
    if arrays:
        return Parts(tokens, mask, tuple(arrays), tuple(scalars + texts))
    return Parts(None, None, tuple(texts or scalars), tuple(scalars if texts else ()))


def digest_tokens(tokens: np.ndarray, mask: np.ndarray | None = None) -> int:
    """Of one row. An additive mask, which is 0 where tokens are real, is not applied."""
    if mask is not None and mask.dtype.kind != "f":
        tokens = tokens[mask != 0]
    return digest_bytes(tokens.astype(np.int32).data)


def digest_field(values: list[Snapshot]) -> np.ndarray:
    """One digest for each row of some snapshots."""
    if all(value.has_array and value.shape[1:] == values[0].shape[1:] for value in values):
        return digest_rows(np.concatenate([value.array() for value in values]))
    return np.concatenate([value.digests() for value in values])


def content_and_tag(parts: Parts, digests: Callable[[str], np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """`digests` gives those of one field for `count` samples: by `digest_tokens` for the tokens."""
    return combine(list(map(digests, parts.content)), count), combine(list(map(digests, parts.tag)), count)

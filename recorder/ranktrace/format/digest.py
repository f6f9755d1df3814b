"""Row digests that are the same on a host and on a device, and that survive `tolist()` and padding with -100.

A row's words (float32 bits, or integers) are laid out LANES wide and summed down and across. Only the sums leave a
device. The digest is a weighted sum of them, in which a word of padding counts for nothing.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import xxhash

LANES = 4093  # a prime, so that no common tensor width lines up with it
BLOCK_WORDS = 2**20  # worked on at once, so that temporary arrays stay small whatever the size of a value
_PADDING: dict[int, Any] = {4: np.float32(-100).view(np.int32), 8: np.int64(-100)}


def mix(values: np.ndarray) -> np.ndarray:
    """Spread every bit of each 64-bit value over all the others."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((31, 0xD6E8FEB86659FD93), (29, 0xCA5A826395121157)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(32))


@functools.cache
def _weights(first: int, count: int) -> np.ndarray:
    return mix(np.arange(first, first + count, dtype=np.uint64)) | np.uint64(1)


def _fold(words: Any) -> tuple[Any, Any, Any]:
    """Sums down the lanes, sums across them, and the words left over."""
    lines = words.shape[1] // LANES
    grid = words[:, : lines * LANES].reshape(len(words), lines, LANES)
    return grid.sum(1, dtype=words.dtype), grid.sum(2, dtype=words.dtype), words[:, lines * LANES :]


def row_blocks(array: Any, most: int) -> Iterator[Any]:
    """A numpy or torch array in slices of at most so many items, or else of one row."""
    step = max(1, most // max(1, math.prod(array.shape[1:])))
    return (array[start : start + step] for start in range(0, len(array), step))


def flat_pieces(array: Any, most: int) -> Iterator[Any]:
    """An array's items in order. Flattening a strided one whole would copy it."""
    for block in row_blocks(array, most):
        if math.prod(block.shape) <= most:
            yield block.reshape(1, -1)
        else:
            yield from flat_pieces(block[0], most)


def fold(block: Any, most: int, words_of: Callable[[Any], Any], library: ModuleType) -> tuple[Any, Any, Any]:
    """The sums of one of `row_blocks`, for `digest_folded`. `library` is numpy or torch."""
    size = math.prod(block.shape)
    if size <= most:
        return _fold(words_of(block).reshape(len(block), -1))
    down = across = rest = None
    done = 0
    for words in map(words_of, flat_pieces(block[0], max(most // LANES, 1) * LANES)):
        if rest is not None and rest.shape[1]:
            words = library.concatenate([rest, words], 1)
        own_down, own_across, rest = _fold(words)
        if down is None or across is None:
            down, across = own_down, library.tile(own_down[:, :1], (1, size // LANES))
        else:
            down += own_down
        across[:, done : done + own_across.shape[1]] = own_across
        done += own_across.shape[1]
    return down, across, rest


def digest_blocks(array: Any, most: int, digest: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Results go into one array. Small ones that outlive large temporaries would keep the heap from being reused."""
    digests, done = np.empty(len(array), np.uint64), 0
    for block in row_blocks(array, most):
        digests[done : done + len(block)] = digest(block)
        done += len(block)
    return digests


def digest_folded(down: np.ndarray, across: np.ndarray, rest: np.ndarray) -> np.ndarray:
    padding = np.full(1, _PADDING[down.itemsize])
    rest = rest - padding
    down = down - padding * padding.dtype.type(across.shape[1])
    down[:, : rest.shape[1]] += rest
    across = np.column_stack([across - padding * padding.dtype.type(LANES), rest.sum(1, dtype=rest.dtype)])
    # The first line of lanes has no weight of its own, so a short row and its padded copy agree.
    across_weights = _weights(LANES, 1 << across.shape[1].bit_length())
    return mix(_weigh(down, _weights(0, LANES)) + _weigh(across[:, 1:], across_weights))


def _weigh(words: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return words.astype(np.int64, copy=False).view(np.uint64) @ weights[: words.shape[1]]


def _words_of(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array.astype(np.int64, copy=False)
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, np.float32).view(np.int32)


def digest_rows(array: np.ndarray) -> np.ndarray:
    """One digest for each row of a numeric array."""
    if array.size > BLOCK_WORDS and len(array) > 1:
        return digest_blocks(array, BLOCK_WORDS, digest_rows)
    width = array.size // max(len(array), 1)
    if width > LANES:
        return digest_folded(*fold(array, BLOCK_WORDS, _words_of, np))
    words = _words_of(array).reshape(len(array), width)
    return mix(_weigh(words - _PADDING[words.itemsize], _weights(0, LANES)))


digest_bytes = xxhash.xxh3_64_intdigest


def digest_pieces(pieces: Iterable[Any]) -> int:
    """`digest_bytes` of them all, joined."""
    running = xxhash.xxh3_64()
    for piece in pieces:
        running.update(piece)
    return running.intdigest()


def digest_text(text: str) -> int:
    if len(text) <= BLOCK_WORDS:
        return digest_bytes(text.encode(errors="replace"))
    pieces = (text[at : at + BLOCK_WORDS] for at in range(0, len(text), BLOCK_WORDS))
    return digest_pieces(piece.encode(errors="replace") for piece in pieces)


def digest_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(digest_text, texts), np.uint64)


def combine(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """One digest a row from those of several fields; 0 where there are none."""
    if not columns:
        return np.zeros(rows, np.uint64)
    return functools.reduce(lambda so_far, column: mix(so_far) + column, columns)

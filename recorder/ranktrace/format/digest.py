"""Row digests that are the same on a host and on a device, and that survive `tolist()` and padding with -100.

A row's words (float32 bits, or integers) are laid out LANES wide and summed down and across. The digest is a weighted
sum of those sums, in which a word of padding counts for nothing. The arithmetic is written for numpy and torch alike.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

LANES = 4093  # a prime, so that no common tensor width lines up with it
BLOCK_WORDS = 2**20  # worked on at once, so that temporary arrays stay small whatever the size of a value
_FLOAT_PADDING = int(np.float32(-100).view(np.int32))
# By the bytes of a word. A bfloat16 is the upper half of a float32, and may be summed as that.
_PADDING = {2: _FLOAT_PADDING >> 16, 4: _FLOAT_PADDING, 8: -100}


class Library(NamedTuple):
    """What numpy and torch do in different ways."""

    words: Callable[[Any], Any]  # an array's values, as integers in which a block of them can be summed
    zeros: Callable[[Any, int], Any]  # so many for each row of an array, as integers as wide as its words
    weigh: Callable[[Any, int], Any]  # each row's words times the weights from this one on, summed in int64


def _signed(number: int, size: int = 8) -> int:
    """As an integer of so many bytes holds it."""
    half = 1 << (8 * size - 1)
    return (number + half) % (2 * half) - half


def _shifted(values: Any, bits: int) -> Any:
    return (values >> bits) & ((1 << (64 - bits)) - 1)


_OFFSET, _FIRST_FACTOR, _SECOND_FACTOR = map(_signed, (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xCA5A826395121157))


def _spread(values: Any) -> Any:
    """`mix`, in int64, because torch has no arithmetic on uint64."""
    values = values + _OFFSET
    values = (values ^ _shifted(values, 31)) * _FIRST_FACTOR
    values = (values ^ _shifted(values, 29)) * _SECOND_FACTOR
    return values ^ _shifted(values, 32)


def mix(values: np.ndarray) -> np.ndarray:
    """Spread every bit of each 64-bit value over all the others."""
    return _spread(values.view(np.int64)).view(np.uint64)


def weights_at(places: Any) -> Any:
    return _spread(places) | 1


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


def _grids(words: Any, done: int) -> Iterator[Any]:
    """Words that come after `done` others: the rest of a line, whole lines, and the start of one."""
    rows, width = words.shape
    head = min(-done % LANES, width)
    tail = width - (width - head) % LANES
    for start, end in ((0, head), (head, tail), (tail, width)):
        if start < end:
            yield words[:, start:end].reshape(rows, -1, min(end - start, LANES))


def _weigh_wide(block: Any, most: int, library: Library) -> Any:
    rows, width = len(block), math.prod(block.shape[1:])
    lines, extra = divmod(width, LANES)
    down, across, done = library.zeros(block, LANES), library.zeros(block, lines + 1), 0
    for piece in [block] if rows * width <= most else flat_pieces(block[0], most):
        for grid in _grids(library.words(piece).reshape(rows, -1), done):
            (line, lane), (_, height, length) = divmod(done, LANES), grid.shape
            down[:, lane : lane + length] += grid.sum(1, dtype=grid.dtype)
            across[:, line : line + height] += grid.sum(2, dtype=grid.dtype)
            done += height * length
    size = down.itemsize
    for sums, words in ((down[:, :extra], lines + 1), (down[:, extra:], lines), (across[:, :-1], LANES)):
        sums -= _signed(_PADDING[size] * words, size)
    across[:, -1] -= _signed(_PADDING[size] * extra, size)
    # The first line of lanes has no weight of its own, so a short row and its padded copy agree.
    return library.weigh(down, 0) + library.weigh(across[:, 1:], LANES)


def weigh_rows(block: Any, most: int, library: Library) -> Any:
    """Of one of `row_blocks`. `mix` makes digests of these."""
    width = math.prod(block.shape[1:])
    if width > LANES:
        return _weigh_wide(block, most, library)
    words = library.zeros(block, width)
    words += library.words(block).reshape(len(block), width)
    words -= _PADDING[words.itemsize]
    return library.weigh(words, 0)


@functools.cache
def _weights(first: int, count: int) -> np.ndarray:
    return weights_at(np.arange(first, first + count, dtype=np.int64))


def _weigh(words: np.ndarray, first: int) -> np.ndarray:
    width = words.shape[1]
    return words.astype(np.int64, copy=False) @ _weights(first, 1 << width.bit_length())[:width]


def _words(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array.astype(np.int32 if array.itemsize <= 2 else np.int64, copy=False)
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, np.float32).view(np.int32)


def _zeros(array: np.ndarray, width: int) -> np.ndarray:
    return np.zeros((len(array), width), np.int32 if array.dtype.kind == "f" else np.int64)


_NUMPY = Library(_words, _zeros, _weigh)


def digest_blocks(array: Any, most: int, digest: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Results go into one array. Small ones that outlive large temporaries would keep the heap from being reused."""
    digests, done = np.empty(len(array), np.uint64), 0
    for block in row_blocks(array, most):
        digests[done : done + len(block)] = digest(block)
        done += len(block)
    return digests


def digest_rows(array: np.ndarray) -> np.ndarray:
    """One digest for each row of a numeric array."""
    if array.size > BLOCK_WORDS and len(array) > 1:
        return digest_blocks(array, BLOCK_WORDS, digest_rows)
    return mix(weigh_rows(array, BLOCK_WORDS, _NUMPY))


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

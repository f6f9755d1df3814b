"""Row digests that are the same on a host and on a device, and that survive `tolist()` and padding with -100.

A row's words (float32 bits, or integers) are laid out LANES wide and summed down and across. Only the sums leave a
device. The digest is a weighted sum of them, in which a word of padding counts for nothing.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

LANES = 4093  # a prime, so that no common tensor width lines up with it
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


def fold(words: Any) -> tuple[Any, Any, Any]:
    """Sums down the lanes, sums across them, and the words left over, of a numpy or torch matrix of long rows."""
    whole = words.shape[1] // LANES * LANES
    grid = words[:, :whole].reshape(len(words), -1, LANES)
    return grid.sum(1, dtype=words.dtype), grid.sum(2, dtype=words.dtype), words[:, whole:]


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


def digest_rows(array: np.ndarray) -> np.ndarray:
    """One digest for each row of a numeric array."""
    rows = array.reshape(len(array), array.size // max(len(array), 1))
    if rows.dtype.kind == "f":
        with np.errstate(all="ignore"):
            words = np.ascontiguousarray(rows, np.float32).view(np.int32)
    else:
        words = rows.astype(np.int64, copy=False)
    if words.shape[1] > LANES:
        return digest_folded(*fold(words))
    return mix(_weigh(words - _PADDING[words.itemsize], _weights(0, LANES)))


digest_bytes = xxhash.xxh3_64_intdigest


def digest_texts(texts: Iterable[str]) -> np.ndarray:
    return np.array([digest_bytes(text.encode(errors="replace")) for text in texts], np.uint64)


def combine(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """One digest a row from those of several fields; 0 where there are none."""
    if not columns:
        return np.zeros(rows, np.uint64)
    return functools.reduce(lambda so_far, column: mix(so_far) + column, columns)

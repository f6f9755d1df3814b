"""A fingerprint of each token row's tokens, and one of its mask. 0 stands for unknown."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.digest import mix
from ranktrace.format.tables import BLANK
from ranktrace_analyzer.derived.tokens.columns import blocks, lists_of
from ranktrace_analyzer.derived.tokens.rows import MARKS
from ranktrace_analyzer.reading.run import Run

TOKEN_ASPECTS = ("tokens", "masks")
_PLACE = ("pass_id", "batch", "slot")


def _of_lists(column: pl.Series, left_out: int) -> np.ndarray:
    """Each item counts with its place in its list."""
    offsets, values = lists_of(column)
    kept = np.flatnonzero(values != left_out)
    edges = kept.searchsorted(offsets)
    places = kept - np.repeat(offsets[:-1], np.diff(edges))
    totals = np.zeros(len(kept) + 1, np.uint64)
    np.cumsum(mix((places << 32 | values[kept].view(np.uint32)).view(np.uint64)), out=totals[1:])
    return np.diff(totals[edges])


def _combined(*parts: np.ndarray) -> np.ndarray:
    total = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        total = mix(total + part.astype(np.uint64))
    return total.astype(np.uint32)


def row_prints(run: Run, by_digest: bool) -> Iterator[pl.DataFrame]:
    """Blocks of `rank`, `pass_id`, `batch`, `slot` and each of TOKEN_ASPECTS.

    Without `by_digest`, the run must be redacted: its tokens are then known by their number and their landmarks.
    """
    counts = ("side", "length", "labels", "same", "next", "padding_labels")
    for block in blocks(run, *_PLACE, *counts, "labelled", *MARKS, "digest" if by_digest else "tokens"):
        side, length, *labels = (block[name].fill_null(0).to_numpy() for name in counts)
        if by_digest:
            tokens = _combined(side, length, block["digest"].fill_null(0).to_numpy())
        else:
            tokens = (
                _combined(side, length, _of_lists(block["tokens"], BLANK)) * block["tokens"].is_not_null().to_numpy()
            )
        # Any kind of boundary may mark a pack, and a row begins at 0 whether or not it says so.
        boundaries = np.maximum.reduce([_of_lists(block[name], 0) for name in MARKS])
        masks = _combined(side, *labels, _of_lists(block["labelled"], BLANK), boundaries)
        yield block.select("rank", *_PLACE).with_columns(tokens=pl.Series(tokens), masks=pl.Series(masks))

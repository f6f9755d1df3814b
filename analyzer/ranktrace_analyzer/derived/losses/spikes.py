"""Micro-batches whose loss jumps against their neighbours'."""

import polars as pl

from ranktrace_analyzer.derived.losses.batches import IS_LOSS

NEAREST = 8  # on each side, give the usual level; the first so many batches are a warm-up, and are not judged
NEIGHBOURS = 32  # before a batch, give the noise
NOISE_QUANTILE = 0.8  # of the changes from one batch to the next, to which a trend adds little
TIMES_NOISE = 4  # about seven standard deviations, if the noise is normal
LEAST_RATIO = 1.25  # to the neighbours' median; a very smooth curve has bumps that nobody would call a spike
LEAST_SHARE = 0.05  # of the first losses; a loss that has fallen to nothing varies by orders of magnitude

_SERIES = ("rank", "turn")


def with_neighbours(numbers: pl.DataFrame) -> pl.DataFrame:
    """The finite losses of whole ranks, with the `usual` level and `noise` before each, and whether it `is_spike`."""
    level, usual, later = pl.col("level"), pl.col("usual"), pl.col("later")
    finite = numbers.filter(IS_LOSS, level.is_finite(), pl.col("scored").ne_missing(0))
    before = level.shift(1)
    changes = before.diff().abs()
    windows = finite.with_columns(
        usual=before.rolling_median(NEAREST).over(_SERIES),
        noise=changes.rolling_quantile(NOISE_QUANTILE, "higher", NEIGHBOURS, min_samples=1).over(_SERIES),
        later=level.reverse().shift(1).rolling_median(NEAREST, min_samples=1).reverse().over(_SERIES),
        first=level.head(NEAREST).abs().median().over(_SERIES),
    )
    least = pl.max_horizontal(
        TIMES_NOISE * pl.col("noise"), (LEAST_RATIO - 1) * usual.abs(), LEAST_SHARE * pl.col("first")
    )
    # A loss that stays up has met another source, or another phase of the training.
    comes_down = (level - later > (level - usual) / 2).fill_null(True)
    is_spike = pl.when(usual.is_not_null()).then((level - usual > least) & comes_down)
    return windows.with_columns(is_spike=is_spike).drop("later", "first")

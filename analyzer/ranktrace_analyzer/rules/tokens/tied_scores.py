"""Pairs whose two sides differ as tokens and yet score alike, as the loss and its gradient show."""

import math
from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.losses.batches import IS_LOSS, map_numbers
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run

FEWEST_STEPS = 3  # one batch may hold nothing but ties
NO_GRADIENT = 1e-5  # a norm that is only rounding; DPO starts at a loss of ln 2 too, but with a gradient
ROUNDING = 0.005  # bfloat16 keeps ln 2 to 0.25%
_MOST_FACTOR = 64  # past this, any number is within rounding of some whole factor


def _is_ln_2() -> pl.Expr:
    """A loss may be a sum over its pairs, or be divided by the accumulation count."""
    ratio = pl.col("value") / math.log(2)
    factor = pl.max_horizontal(ratio, 1 / ratio)
    return (ratio > 0) & (factor.round() <= _MOST_FACTOR) & ((factor / factor.round() - 1).abs() < ROUNDING)


def _tied_steps(numbers: pl.DataFrame) -> pl.DataFrame:
    is_flat = (pl.col("kind") == "norm") & (pl.col("value") < NO_GRADIENT)
    return numbers.group_by("rank").agg(
        is_tied=pl.when(IS_LOSS).then(_is_ln_2()).otherwise(is_flat).all() & IS_LOSS.any(),
        steps=pl.col("step").filter(is_flat).n_unique(),
    )


def tied_scores(run: Run, scan: Scan) -> Iterator[Finding]:
    loader, vocabulary = scan.loader, scan.vocabulary
    if loader.phase != "train" or scan.consumer.class_losses or scan.consumer.losses:
        return
    ranks = pl.concat(map_numbers(run, loader, _tied_steps))
    steps = max(ranks["steps"], default=0)
    if steps < FEWEST_STEPS or not ranks["is_tied"].all():
        return
    notes, advice = [], "take each score at its row's last real token, and see that each side reaches the model"
    if vocabulary.pad is not None and vocabulary.pad in vocabulary.stops:
        notes = [
            f"the pad token is {vocabulary.text_of(vocabulary.pad)}, which also ends turns: a score that is taken "
            "before the first pad token may see only the prompt"
        ]
        advice = "pad with a token of its own, or find each row's last token by the attention mask"
    yield Finding(
        f"both sides of every pair score alike: in {count_of(steps, 'step')} the loss is that of a tie (ln 2), and "
        "there is no gradient",
        severity="warning",
        ranks=ranks["rank"].to_list(),
        dataset=loader.name,
        count=0,
        where=f"{loader.site}, {loader.name} loader",
        notes=notes,
        help=advice,
    )

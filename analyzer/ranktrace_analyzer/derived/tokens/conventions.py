"""How each loader's labels relate to its tokens, from the counts alone."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, get_args

import polars as pl

from ranktrace.format.tables import CHOSEN, DECODER, LOSS_MASK, SHIFT_LABELS
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.consumers import Consumer, consumer_of
from ranktrace_analyzer.reading.run import Run, derived

Convention = Literal["aligned", "pre-shifted", "seq2seq", "masked LM", "classification", "no labels", "unknown"]

_MOST = 0.95  # of the labels must fit a convention; the last of each packed sample may not


@dataclass(frozen=True)
class Labelling:
    convention: Convention
    ignore: int | None  # a label that is not negative, which the loss ignores
    only_mask: bool  # a loss mask stands in for labels
    shift_labels: bool
    pairs: bool

    @property
    def causal(self) -> bool:
        return self.convention in ("aligned", "pre-shifted")

    @property
    def generative(self) -> bool:
        return self.causal or self.convention == "seq2seq"


UNKNOWN_LABELLING = Labelling("unknown", None, False, False, False)


def _convention(loader: Loader, consumer: Consumer, sums: Counter[str]) -> Convention:
    if loader.first.info.get("convention") in get_args(Convention):  # a bundle's counts do not show it
        return loader.first.info["convention"]
    kinds = " ".join(str(model["kind"]) for model in consumer.models)
    if sums["decoder"]:
        return "seq2seq" if consumer.encoder_decoder else "unknown"
    if not sums["labelled"] or not sums["labels"] and loader.phase != "train":  # prediction may fill in dummies
        return "no labels"
    if "MaskedLM" in kinds:
        return "masked LM"
    if "Classification" in kinds:
        return "classification"
    # Labels that were recorded before the loss showed its ignore value still count it, so later ones decide.
    labels, same, following = (
        sums[f"fresh {name}" if sums["fresh labels"] else name] for name in ("labels", "same", "next")
    )
    if max(same, following) >= _MOST * labels or not sums["fresh labels"] and same != following:
        return "aligned" if same >= following else "pre-shifted"
    classes = max((loss["classes"] for loss in consumer.losses), default=0)
    if classes and consumer.embeddings and 4 * classes < consumer.embeddings:
        return "classification"
    return (
        "masked LM" if 0 < sums["same"] < sums["labels"] / 2 < sums["length"] / 4 and not consumer.causal else "unknown"
    )


def ignore_value(consumer: Consumer) -> int | None:
    return max((value for value in consumer.ignored if value >= 0), default=None)


@derived
def labellings(run: Run) -> dict[Loader, Labelling]:
    """For each loader that delivered tokens."""
    loader_of = {key: epoch.loader for key, epoch in epoch_of_pass(run).items()}
    totals: dict[Loader, Counter[str]] = defaultdict(Counter)
    kind, side = pl.col("label_kind"), pl.col("side")
    for block in blocks(run, "pass_id", "side", "length", "label_kind", "labels", "same", "next", "ignore"):
        for loader, rows in by_pass(block, loader_of):
            ignore = ignore_value(consumer_of(run, loader))
            counts = pl.col("labels", "same", "next").cast(pl.Int64)
            sums = rows.select(
                pl.col("length").cast(pl.Int64).sum(),
                counts.sum(),
                (counts if ignore is None else counts.filter(pl.col("ignore") == ignore)).sum().name.prefix("fresh "),
                labelled=(kind > 0).sum(),
                only_mask=(kind == LOSS_MASK).sum(),
                shift_labels=(kind == SHIFT_LABELS).sum(),
                decoder=(side == DECODER).sum(),
                pairs=(side == CHOSEN).sum(),
            )
            totals[loader].update(sums.row(0, named=True))
    return {
        loader: Labelling(
            _convention(loader, consumer_of(run, loader), sums),
            ignore_value(consumer_of(run, loader)),
            *(sums[name] > 0 for name in ("only_mask", "shift_labels", "pairs")),
        )
        for loader, sums in totals.items()
    }

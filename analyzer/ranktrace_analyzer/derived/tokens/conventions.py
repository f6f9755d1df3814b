"""How each loader's labels relate to its tokens, from the counts alone."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal, get_args

import polars as pl

from ranktrace.format.tables import CHOSEN, DECODER, LOSS_MASK, SHIFT_LABELS
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass, loaders
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.consumers import Consumer, consumer_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables

Convention = Literal["aligned", "pre-shifted", "seq2seq", "masked LM", "classification", "no labels", "unknown"]

FITTING_LABELS = 0.95  # of the labels must fit a convention; the last of each packed sample may not
TOKENS_A_CLASS = 4  # a head with so many times fewer outputs than the embedding has rows predicts no tokens
MOST_MASKED = 0.5  # of the tokens have a label in masked LM; BERT masks 15%, and 40% is high


@dataclass(frozen=True)
class Labelling:
    convention: Convention
    ignore: int | None  # a label that is not negative, which the loss ignores
    only_mask: bool  # a loss mask stands in for labels
    shift_labels: bool
    pairs: bool
    masks_nothing: bool = False  # every real token has a label

    @property
    def causal(self) -> bool:
        return self.convention in ("aligned", "pre-shifted")

    @property
    def generative(self) -> bool:
        return self.causal or self.convention == "seq2seq"


UNKNOWN_LABELLING = Labelling("unknown", None, False, False, False)


@dataclass
class LabelCounts:
    length: int = 0  # of the rows that have labels
    labels: int = 0
    same: int = 0  # labels that equal their own token
    next: int = 0
    # The same of the rows that were delivered after the loss had shown its ignore value. Earlier ones count that too.
    fresh_labels: int = 0
    fresh_same: int = 0
    fresh_next: int = 0
    # Rows of each kind.
    labelled: int = 0
    only_mask: int = 0
    shift_labels: int = 0
    decoder: int = 0
    pairs: int = 0


def convention_of(counts: LabelCounts, consumer: Consumer, trains: bool) -> Convention:
    if counts.decoder:
        return "seq2seq" if consumer.encoder_decoder else "unknown"
    if not counts.labelled or (not counts.labels and not trains):  # prediction may fill in dummies
        return "no labels"
    labels, same, following = counts.labels, counts.same, counts.next
    if counts.fresh_labels:
        labels, same, following = counts.fresh_labels, counts.fresh_same, counts.fresh_next
    causal: Convention = "aligned" if same >= following else "pre-shifted"
    if labels and max(same, following) >= FITTING_LABELS * labels:
        return causal
    # Only where the labels do not tell does the model's name.
    kinds = " ".join(model.kind for model in consumer.models)
    if "MaskedLM" in kinds:
        return "masked LM"
    if "Classification" in kinds:
        return "classification"
    if not labels or (not counts.fresh_labels and same != following):
        return causal
    classes = max((loss.classes for loss in consumer.losses), default=0)
    if classes and consumer.embeddings and TOKENS_A_CLASS * classes < consumer.embeddings:
        return "classification"
    # Most of its labels stand where a mask token does.
    is_masked = 0 < 2 * counts.same < counts.labels < MOST_MASKED * counts.length
    return "masked LM" if is_masked and not consumer.causal else "unknown"


def _labelling(loader: Loader, counts: LabelCounts, consumer: Consumer) -> Labelling:
    stated: Any = loader.first.info.convention  # a bundle's counts do not show it
    convention = stated if stated in get_args(Convention) else convention_of(counts, consumer, loader.phase == "train")
    kinds = counts.only_mask > 0, counts.shift_labels > 0, counts.pairs > 0
    return Labelling(convention, ignore_value(consumer), *kinds, masks_nothing=counts.labels == counts.length)


def ignore_value(consumer: Consumer) -> int | None:
    return max((value for value in consumer.ignored if value >= 0), default=None)


def _label_counts(rows: pl.DataFrame, ignore: int | None) -> dict[str, int]:
    kind, side, counts = pl.col("label_kind"), pl.col("side"), pl.col("labels", "same", "next").cast(pl.Int64)
    sums = rows.select(
        pl.col("length").filter(kind > 0).cast(pl.Int64).sum(),
        counts.sum(),
        (counts if ignore is None else counts.filter(pl.col("ignore") == ignore)).sum().name.prefix("fresh_"),
        labelled=(kind > 0).sum(),
        only_mask=(kind == LOSS_MASK).sum(),
        shift_labels=(kind == SHIFT_LABELS).sum(),
        decoder=(side == DECODER).sum(),
        pairs=(side == CHOSEN).sum(),
    )
    return sums.row(0, named=True)


@derived
def labellings(run: Run) -> dict[Loader, Labelling]:
    """For each loader that delivered tokens."""
    ignored = {loader: (loader.name, ignore_value(consumer_of(run, loader))) for loader in loaders(run)}
    groups = {key: ignored[epoch.loader] for key, epoch in epoch_of_pass(run).items()}

    def count(share: Tables) -> list[tuple[str, dict[str, int]]]:
        frames = blocks(share, "pass_id", "side", "length", "label_kind", "labels", "same", "next", "ignore")
        parts = (part for block in frames for part in by_pass(block, groups))
        return [(name, _label_counts(rows, ignore)) for (name, ignore), rows in parts]

    named = {loader.name: loader for loader in loaders(run)}
    totals: dict[Loader, Counter[str]] = defaultdict(Counter)
    for name, counts in itertools.chain.from_iterable(run.summarise(count, "sequences")):
        totals[named[name]].update(counts)
    return {loader: _labelling(loader, LabelCounts(**own), consumer_of(run, loader)) for loader, own in totals.items()}

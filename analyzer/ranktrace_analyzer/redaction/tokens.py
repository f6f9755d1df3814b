"""Reduces token rows to their structure: no token of the text, and no count that depends on which tokens are equal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.tables import BLANK, DECODER, TABLES
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.loaders.structures import structure_at
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.consumers import Consumer, consumer_of, ranges_matter
from ranktrace_analyzer.derived.tokens.conventions import UNKNOWN_LABELLING, Labelling, labellings
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.vocabulary import SPECIAL, Vocabulary, vocabularies
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.redaction.landmarks import blanked, is_most, is_tokenized
from ranktrace_analyzer.redaction.tables import Owner, Reducer

_USUAL_IGNORE = -100


class _Treatment(NamedTuple):
    vocabulary: Vocabulary
    loader: Loader | None  # None for a pass that only feeds a dispatcher


@derived
def _signed_loaders(run: Run) -> set[Loader]:
    """Those whose labels are no known kind, and negative in a way that no loss was seen to ignore: they are numbers."""
    unknown = {loader for loader, labelling in labellings(run).items() if labelling.convention == "unknown"}
    loader_of = {key: epoch.loader for key, epoch in epoch_of_pass(run).items() if epoch.loader in unknown}
    signed = set()
    for block in blocks(run, "pass_id", "negative_label") if unknown else ():
        for loader, rows in by_pass(block, loader_of):
            if set(rows["negative_label"].drop_nulls().unique()) - {
                0,
                _USUAL_IGNORE,
                *consumer_of(run, loader).ignored,
            }:
                signed.add(loader)
    return signed


def _by_treatment(
    owner: Owner, frame: pl.DataFrame, reduce: Callable[[Owner, _Treatment, pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame:
    """Reduce the rows of each loader and tokenizer apart, and those past the token cap too."""
    run, rank = owner.scope.run, owner.rank
    groups: dict[_Treatment, list[int]] = {}
    for pass_id in frame["pass_id"].unique():
        epoch = epoch_of_pass(run).get((rank, pass_id))
        vocabulary = vocabularies(run).get((rank, pass_id), Vocabulary())
        groups.setdefault(_Treatment(vocabulary, epoch.loader if epoch else None), []).append(pass_id)
    unread = frame["tokens"].null_count() if "tokens" in frame.columns else 0
    if len(groups) == 1 and unread in (0, len(frame)):
        return reduce(owner, next(iter(groups)), frame)
    parts, numbered = [], frame.with_row_index("at")
    for treatment, pass_ids in groups.items():
        own = numbered.filter(pl.col("pass_id").is_in(pass_ids))
        halves = [own.filter(pl.col("tokens").is_null() == is_null) for is_null in (False, True)] if unread else [own]
        parts += [reduce(owner, treatment, half) for half in halves if len(half)]
    return pl.concat(parts).sort("at").drop("at") if parts else frame


def _labelling(run: Run, treatment: _Treatment) -> Labelling:
    return labellings(run).get(treatment.loader, UNKNOWN_LABELLING) if treatment.loader else UNKNOWN_LABELLING


def _decoder_widths(owner: Owner, frame: pl.DataFrame) -> pl.Series:
    """A decoder's row was stored without its negative labels."""
    widths = {}
    for pass_id, batch in frame.filter(side=DECODER).select("pass_id", "batch").unique().iter_rows():
        widths[pass_id, batch] = 0
        if found := structure_at(owner.scope.run, owner.rank, pass_id, batch):
            structure, shapes = found
            own = (shapes[stream.tokens][-1] for stream in structure.streams if stream.side == DECODER)
            widths[pass_id, batch] = next(own, 0)
    rows = frame.select("pass_id", "batch", "side", "length").iter_rows()
    lengths = [widths[pass_id, batch] if side == DECODER else length for pass_id, batch, side, length in rows]
    return pl.Series(lengths, dtype=pl.Int32)


def _without_signs(owner: Owner, treatment: _Treatment, frame: pl.DataFrame) -> pl.DataFrame:
    """As if no label were negative."""
    if treatment.loader not in _signed_loaders(owner.scope.run):
        return frame
    length, has_labels, is_decoder = pl.col("length"), pl.col("label_kind") > 0, pl.col("side") == DECODER
    frame = frame.with_columns(length=_decoder_widths(owner, frame)).with_columns(
        labelled=pl.when(has_labels).then(pl.concat_list(pl.lit(0, pl.Int32), length)),
        labels=pl.when(has_labels).then(length),
        padding_labels=pl.when(has_labels).then(pl.col("padding").fill_null(0)),
    )
    if "tokens" not in frame.columns:
        return frame
    blank = pl.lit(BLANK, pl.Int32)
    frame = frame.with_columns(last_label=pl.when(has_labels).then(blank))
    blanks = blank.repeat_by(length)
    return frame.with_columns(
        tokens=pl.when(is_decoder, pl.col("tokens").is_not_null()).then(blanks).otherwise("tokens")
    )


def _counts(owner: Owner, treatment: _Treatment, frame: pl.DataFrame) -> pl.DataFrame:
    """A label equals a neighbouring token by chance where the text repeats one. Only the convention is kept."""
    frame = _without_signs(owner, treatment, frame)
    labelling, labels = _labelling(owner.scope.run, treatment), pl.col("labels")
    # Labels from before the loss showed its ignore value still count it, so only `same` or `next` tells the targets.
    is_stale = pl.lit(False) if labelling.ignore is None else pl.col("ignore") != labelling.ignore
    counts = {"same": labels * 0, "next": labels * 0}
    if labelling.causal:
        name = "same" if labelling.convention == "aligned" else "next"
        counts[name] = pl.when(is_stale).then(name).otherwise(labels)
    else:  # a decoder's tokens are its labels
        targets = pl.when(pl.col("side") == DECODER).then("same").otherwise(labels)
        counts["same"] = pl.when(is_stale).then(targets).otherwise(labels * 0)
    return frame.with_columns(**counts)


def _mark_past_embedding(rows: Rows, shown: np.ndarray, consumer: Consumer) -> None:
    """The first such id of a row stands for all, and shows only that it is past the embedding."""
    tokens, size = rows.landmarks.tokens, consumer.embeddings
    if not size or tokens.max(initial=0) < size:
        return
    places = np.flatnonzero(tokens >= size)
    row = rows.landmarks.row_of(places)
    places = places[(np.diff(row, prepend=-1) != 0) & (~rows.decoder[row] | consumer.encoder_decoder)]
    shown[places] = np.where(shown[places] == BLANK, size, shown[places])


def _range_marks(run: Run, consumer: Consumer) -> dict[str, pl.Expr]:
    """Of a row's largest and negative ids, only that they are out of range."""
    marks = dict.fromkeys(("padding_max", "label_max", "negative_label", "negative_ids"), pl.lit(None, pl.Int32))
    if not ranges_matter(run):
        return marks
    if size := consumer.embeddings:
        marks["padding_max"] = pl.when(pl.col("padding_max") >= size).then(pl.lit(size, pl.Int32))
    if consumer.losses:
        outputs = max(loss.classes for loss in consumer.losses)
        marks["label_max"] = pl.when(pl.col("label_max") >= outputs).then(pl.lit(outputs, pl.Int32))
        marks["negative_label"] = pl.col("negative_label")
    if has_failed(run):
        marks["negative_ids"] = pl.when(pl.col("negative_ids") > 0).then(pl.lit(1, pl.Int32))
    return marks


def _last_labels(rows: Rows, embeddings: int | None) -> np.ndarray:
    """A row's last label is read only to see whether it is a stop token beyond the inputs."""
    last = rows.column("last_label")
    is_special = (rows.vocabulary.kinds(last) & SPECIAL != 0) & rows.shifted
    if not is_tokenized(rows, embeddings) and is_most(~is_special):
        is_special[:] = False
    return np.where(is_special | (last == -1), last, BLANK).astype(np.int32)


def _tails(rows: Rows, shown: np.ndarray) -> np.ndarray:
    """A final run of one token is kept only where it is padding, or is shown anyway."""
    ends, tails = rows.offsets[1:], rows.column("constant_tail")
    is_kept = (rows.end < ends) | (rows.unmasked & rows.labelled & (rows.targets == 0) & (tails >= ends - rows.start))
    if len(shown):
        is_kept |= rows.vocabulary.kinds(shown.take(ends - 1, mode="clip")) & SPECIAL != 0
    return np.where(is_kept, tails, np.minimum(ends - rows.start, 1)).astype(np.int32)


def _tokens(owner: Owner, treatment: _Treatment, frame: pl.DataFrame) -> pl.DataFrame:
    run = owner.scope.run
    consumer = consumer_of(run, treatment.loader) if treatment.loader else Consumer()
    frame = _counts(owner, treatment, frame)
    rows = Rows(frame, treatment.vocabulary, _labelling(run, treatment))
    shown = blanked(rows, consumer.embeddings) if rows.has_tokens else np.zeros(0, np.int32)
    tails = _tails(rows, shown)
    if rows.has_tokens:
        if ranges_matter(run):
            _mark_past_embedding(rows, shown, consumer)
        values = pa.Array.from_buffers(pa.int32(), len(shown), [None, pa.py_buffer(shown)])
        buffers = [None, pa.py_buffer(rows.offsets)]
        lists = pa.Array.from_buffers(pa.large_list(pa.int32()), len(frame), buffers, children=[values])
        frame = frame.with_columns(tokens=pl.Series(lists))
    return frame.with_columns(
        constant_tail=pl.Series(tails),
        last_label=pl.when(pl.col("last_label").is_not_null()).then(pl.Series(_last_labels(rows, consumer.embeddings))),
        foreign=pl.lit(rows.holds_foreign_ids or None, pl.Boolean),
        **_range_marks(run, consumer),
    )


_COUNTS = ("length", "labelled", "labels", "same", "next", "padding_labels")
_TOKENS = (
    "tokens",
    "constant_tail",
    "last_label",
    "foreign",
    "padding_max",
    "label_max",
    "negative_label",
    "negative_ids",
)

# The first that gives all the columns wanted is used, so that counts can be read without the tokens.
REDUCERS = [
    Reducer(
        _COUNTS,
        ("pass_id", "batch", "side", "label_kind", "ignore", "padding"),
        lambda owner, frame: _by_treatment(owner, frame, _counts),
    ),
    Reducer(
        (*_COUNTS, *_TOKENS),
        tuple(TABLES["sequences"].columns),
        lambda owner, frame: _by_treatment(owner, frame, _tokens),
    ),
]

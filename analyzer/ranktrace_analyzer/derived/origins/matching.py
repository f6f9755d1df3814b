"""Finds the rows of a source in the text of delivered samples."""

from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.origins.files import texts_of
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.row_samples import with_samples
from ranktrace_analyzer.derived.tokens.strips import tokenizer_of
from ranktrace_analyzer.derived.tokens.vocabulary import vocabularies
from ranktrace_analyzer.reading.run import Run, derived

MOST_TOKENS = 2**25  # that are decoded; the recorder reads no file with many more
SHORTEST_TEXT = 6  # characters, without white space
TELLING_TEXT = 12  # so many characters name a row though its other texts were cut off
USED_FIELD = 0.25  # a field that shows for fewer of its rows is not trained on, as an id or a date is not
_PATTERNS_AT_ONCE = 50_000
_PLACE = ("rank", "pass_id", "batch", "slot")


class Decoded(NamedTuple):
    """A sample's `key` is its root index, or else negative. It has a `text`, a `first` token and so many `tokens`."""

    samples: pl.DataFrame
    is_whole: bool  # it holds every row that was asked for


def _plain(text: pl.Expr) -> pl.Expr:
    """Tokenizers and templates change white space, and some change case."""
    return text.str.replace_all(r"\s+", "").str.to_lowercase()


def decode(run: Run, loader: Loader, wanted: list[int] | None = None, most_rows: int | None = None) -> Decoded:
    """Of the first epoch; or the samples with some root indices, in whichever epoch they first came."""
    tokenizer = tokenizer_of(run, vocabularies(run)[loader.first.rank, loader.first.id])
    epochs = loader.epochs[:1] if wanted is None else loader.epochs
    passes = {(rank, each.id): loader for epoch in epochs for rank, each in epoch.passes.items()}
    parts = [pl.DataFrame(schema={"key": pl.Int64, "text": pl.String, "first": pl.Int32, "tokens": pl.UInt32})]
    tokens_left, rows_read, is_whole = MOST_TOKENS, 0, tokenizer is not None
    waiting = None if wanted is None else set(wanted)
    for block in blocks(run, *_PLACE[1:], "tokens") if tokenizer is not None else ():
        for _, frame in by_pass(block, passes):
            is_whole &= not frame["tokens"].null_count() and len(frame) <= (most_rows or len(frame))
            frame = with_samples(
                run, loader, frame.drop_nulls("tokens").head(most_rows or len(frame)), "part", "sample"
            )
            unnamed = -1 - rows_read - pl.int_range(pl.len())
            frame = frame.with_columns(key=pl.when(pl.col("sample") >= 0).then(ROOT_INDEX).otherwise(unnamed))
            rows_read += len(frame)
            if waiting is not None:
                frame = frame.filter(pl.col("key").is_in(list(waiting)))
                waiting -= set(frame["key"])
            ids = frame["tokens"].list.filter(pl.element() >= 0)
            # Not `decode_batch`, which tokenizers 1.0 lacks.
            texts = pl.Series(
                [tokenizer.decode(own, skip_special_tokens=False) for own in ids.to_list()], dtype=pl.String
            )
            parts.append(frame.select("key", text=_plain(pl.lit(texts)), first=ids.list.first(), tokens=ids.list.len()))
            tokens_left -= int(ids.list.len().sum())
        if waiting == set():
            break
        if tokens_left < 0 or (most_rows and rows_read >= most_rows):
            is_whole = False
            break
    samples = pl.concat(parts).group_by("key", maintain_order=True)
    return Decoded(samples.agg(pl.col("text").str.join(), pl.col("first", "tokens").first()), is_whole)


@derived
def whole_epoch(run: Run, loader: Loader) -> Decoded:
    return decode(run, loader)


@derived
def _patterns(run: Run, source: int) -> pl.DataFrame:
    """`row`, `field`, `text`, and whether the text `is_unique` to the row."""
    texts = texts_of(run, source).select("row", "field", text=_plain(pl.col("text")))
    texts = texts.filter(pl.col("text").str.len_chars() >= SHORTEST_TEXT).unique(["row", "text"])
    return texts.with_columns(is_unique=pl.len().over("text") == 1)


class Matches(NamedTuple):
    held: pl.DataFrame  # the `key` of a sample, and each `row` that it is made of
    unseen: list[int]  # rows that have a text of their own in a field that is trained on, which no sample shows


def match(run: Run, source: int, samples: pl.DataFrame) -> Matches:
    patterns = _patterns(run, source)
    distinct = patterns["text"].unique()
    pieces = (distinct[at : at + _PATTERNS_AT_ONCE].to_list() for at in range(0, len(distinct), _PATTERNS_AT_ONCE))
    found = [samples.select("key", pl.col("text").str.extract_many(own, overlapping=True)) for own in pieces]
    shown = pl.concat([samples.select("key", "text").clear(), *(own.explode("text") for own in found)])
    shown = shown.drop_nulls().unique()

    hits = shown.join(patterns.filter("is_unique"), "text")
    candidates = hits.group_by("key", "row").agg(length=pl.col("text").str.len_chars().sum())
    texts = candidates.join(patterns, "row").join(shown.with_columns(is_shown=True), ["key", "text"], "left")
    texts = texts.with_columns(pl.col("is_shown").fill_null(False))
    used = texts.filter(pl.col("is_shown").mean().over("field") >= USED_FIELD)
    rows = used.group_by("key", "row").agg(pl.first("length"), is_whole=pl.col("is_shown").all())
    is_cut = (pl.len().over("key") == 1) & (pl.col("length") >= TELLING_TEXT)
    held = rows.filter(pl.col("is_whole") | is_cut).select("key", "row").sort(pl.all())

    traceable = patterns.filter("is_unique", pl.col("field").is_in(used["field"].unique().implode()))
    return Matches(held, traceable.join(hits, "row", "anti")["row"].unique().sort().to_list())


def is_made_of(samples: pl.DataFrame, matches: Matches) -> bool:
    """Whether most samples come from a source. A few may merely quote one of its rows."""
    return 2 * matches.held["key"].n_unique() > len(samples)


def is_one_for_one(matches: Matches) -> bool:
    """Whether nearly all samples hold one row, so that one which seems to hold two only quotes another."""
    counts = matches.held["key"].unique_counts()
    return len(counts) > 0 and 10 * (counts > 1).sum() <= len(counts)

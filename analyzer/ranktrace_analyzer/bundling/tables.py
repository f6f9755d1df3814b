"""What a bundle keeps of each table, other than token rows."""

import re

import numpy as np
import polars as pl

from ranktrace_analyzer.bundling.events import Numbering
from ranktrace_analyzer.derived.deliveries import deliveries
from ranktrace_analyzer.derived.epochs import epochs
from ranktrace_analyzer.run import Run, derived

_MOST_ROWS_A_SAMPLE = 8
# A result's columns are named by the keys of a dict, which may be sample ids.
_USUAL_WORD = re.compile(
    r"\d{0,2}|u?u?ids?|idxs?|index|indices|keys?|(file)?names?|paths?|files?|samples?|examples?|all|arr|[xy]|hat|true"
    r"|(pred(iction)?|label|target|logit|prob(abilitie)?|score|output|value|result|embedding|feature|loss(e)?|gold)s?",
    re.IGNORECASE,
)
_ID_WORD = re.compile(r"\w?u?u?ids?|idxs?|index|indices|keys?|\w*names?|paths?|files?", re.IGNORECASE)


@derived
def _field_words(run: Run) -> set[str]:
    paths = {path for event in run.events("structure") for path, _, _ in event["fields"]}
    return {word for path in paths for word in re.findall(r"[^\W_]+", path)}


def _column_name(run: Run, name: str, number: Numbering) -> str:
    def public(found: re.Match[str]) -> str:
        if _USUAL_WORD.fullmatch(word := found[0]) or word in _field_words(run):
            return word
        return f"field{number('column word', word)}" + "_id" * bool(_ID_WORD.fullmatch(word))

    return re.sub(r"[^\W_]+", public, name)


@derived
def _plausible_lengths(run: Run) -> tuple[np.ndarray, int, int]:
    """How many rows a whole result may have, by how many it may be off, and the most that one batch may give."""
    sums = run.table("batches", "pass_id", "samples").group_by("rank", "pass_id").agg(pl.col("samples").sum())
    totals = {(rank, pass_id): total for rank, pass_id, total in sums.iter_rows()}
    lengths = {0}
    for epoch in epochs(run):
        if epoch.phase != "train":
            own = [totals.get((rank, each.id), 0) for rank, each in epoch.passes.items()]
            lengths |= {*own, sum(own), epoch.length or 0}
    batch = max((each.largest_batch for epoch in epochs(run) for each in epoch.passes.values()), default=1)
    multiples = np.outer(sorted(lengths), np.arange(1, _MOST_ROWS_A_SAMPLE + 1))
    return np.unique(multiples), run.world * batch, _MOST_ROWS_A_SAMPLE * batch


def _has_a_row_a_sample(run: Run, lengths: np.ndarray) -> np.ndarray:
    """A flat array of tokens has a digest for each token. Renamed, that is a cipher which counting breaks."""
    whole, slack, batch = _plausible_lengths(run)
    after = np.searchsorted(whole, lengths - slack).clip(0, len(whole) - 1)
    return (lengths <= batch) | (np.abs(whole[after] - lengths) <= slack)


@derived
def _evaluated_indices(run: Run) -> pl.Series:
    frames = [deliveries(run, epoch, "position", "sample") for epoch in epochs(run) if epoch.phase != "train"]
    found = [frame[name].unique() for frame in frames for name in ("position", "sample")]
    return pl.concat([pl.Series(dtype=pl.Int64), *found]).unique().cast(pl.UInt64, strict=False).drop_nulls()


def public_values(run: Run, frame: pl.DataFrame, number: Numbering) -> pl.DataFrame:
    digests, kind = pl.col("digests"), pl.col("kind")
    is_safe = pl.Series(_has_a_row_a_sample(run, frame["digests"].list.len().fill_null(0).to_numpy().astype(np.int64)))
    is_safe |= frame["kind"].is_in(["sent", "received"])
    if (frame["kind"] == "result-index").any():
        # Integers that are not this run's indices are the job's own ids, or tokens.
        strays = frame.select(pl.when(kind == "result-index").then(digests)).to_series()
        is_safe &= pl.Series([each is None or each.is_in(_evaluated_indices(run).implode()).all() for each in strays])
    names = {name: _column_name(run, name, number) for name in frame["name"].drop_nulls().unique(maintain_order=True)}
    frame = frame.with_columns(pl.col("name").replace(names))
    return frame if is_safe.all() else frame.with_columns(pl.when(is_safe).then(digests).otherwise(digests * 0))


@derived
def _fewest_classes(run: Run) -> int | None:
    """How many classes the loss has, if a batch's class label is what it is given."""
    labels = {event["class_label"] for event in run.events("structure")}
    given = (
        event for event in run.events("loss") if event["given_to"] == "loss" and labels & event["relations"].keys()
    )
    return min((event["classes"] for event in given), default=None)


def public_samples(run: Run, frame: pl.DataFrame, keep_text: np.ndarray) -> pl.DataFrame:
    label, classes = pl.col("label"), _fewest_classes(run)
    # Only that a label is out of range is kept.
    wrong = pl.when(label >= classes).then(classes).when(label < 0).then(label) if classes else pl.lit(None)
    kept = pl.Series(keep_text)
    return frame.with_columns(
        label=pl.when(kept).then(label).otherwise(wrong).cast(pl.Int64), id=pl.when(kept).then(pl.col("id"))
    )


def public_records(frame: pl.DataFrame, number: Numbering) -> pl.DataFrame:
    names = frame["name"].drop_nulls().unique(maintain_order=True)
    renamed = {name: name if name.isidentifier() else f"records {number('records', name)}" for name in names}
    return frame.with_columns(pl.col("name").replace(renamed), id=pl.lit(None, pl.String))

"""When two deliveries are one sample. This is the only place that chooses between an index, an id and a content.

An index is exact, but names a sample only within one dataset, and across ranks only if they hold the same one. A
content needs no dataset, but augmentation changes it, and it may be unreadable. An id is the user's word.
"""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from ranktrace.format.tables import CONTENTS_VERSION
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.samplers import draws_random_numbers
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, delivered, deliveries, has_indices
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.reading.run import Run, derived

Doubt = Literal["unreadable", "random"]

_FIRST_IDS = 256


@dataclass(frozen=True, eq=False)
class Identity:
    basis: Literal["index", "id", "content"]
    columns: tuple[str, ...]  # of the samples table
    key: pl.Expr  # 0 where it is unknown


BY_INDEX = Identity("index", ("part", "sample"), pl.when(pl.col("sample") >= 0).then(ROOT_INDEX + 1).otherwise(0))
BY_ID = Identity("id", ("tag",), pl.col("tag"))
BY_CONTENT = Identity("content", ("content",), pl.col("content"))


def keyed(run: Run, epoch: Epoch, identity: Identity, *columns: str) -> pl.DataFrame:
    """An epoch's deliveries, with `rank`, these columns and a `key`."""
    frame = deliveries(run, epoch, *dict.fromkeys([*columns, *identity.columns]))
    return frame.select("rank", *columns, key=identity.key)


@derived
def by_value(run: Run, epoch: Epoch) -> Identity:
    """Without indices. A dataset that lacks the `--id-field` has its other scalars in `tag`, such as a class."""
    if not run.info.id_field:
        return BY_CONTENT
    tags = delivered(run, epoch, [epoch.first.rank]).head(_FIRST_IDS).read("tag")["tag"]
    return BY_ID if tags.min() and 2 * tags.n_unique() > len(tags) else BY_CONTENT


@derived
def doubt_about(run: Run, epoch: Epoch, identity: Identity) -> Doubt | None:
    """Why two deliveries with unequal keys may yet be one sample."""
    if identity.basis == "index":
        return None
    if delivered(run, epoch).least(identity.key) == 0:
        return "unreadable"
    return "random" if identity.basis == "content" and draws_random_numbers(run, epoch) else None


def has_own_datasets(run: Run, epoch: Epoch) -> bool:
    """Whether one index was seen to name another sample on each rank."""
    tally = tally_of(run, epoch)
    return tally is not None and tally.relation == "own"


def across_ranks(run: Run, epoch: Epoch) -> Identity:
    tally = tally_of(run, epoch)
    return BY_INDEX if tally is not None and tally.relation == "shared" else by_value(run, epoch)


def across_epochs(run: Run, epoch: Epoch, other_run: Run) -> Identity | None:
    """For one rank's deliveries from one dataset. None if the two runs' digests do not compare."""
    if has_indices(run, epoch):
        return BY_INDEX
    return by_value(run, epoch) if run.shares_digests(other_run) else None


def across_loaders(run: Run, epochs: list[Epoch]) -> Identity | None:
    """None where it would take values that a bundle lacks."""
    values = BY_ID if all(by_value(run, epoch) is BY_ID for epoch in epochs) else BY_CONTENT
    # Indices name the same samples only within one dataset object. Even that may switch between splits.
    share_indices = len({epoch.first.roots for epoch in epochs}) == 1 and across_ranks(run, epochs[0]) is BY_INDEX
    if not run.has_values:
        return BY_INDEX if share_indices else None
    if share_indices and (
        not compares_across_loaders(run, values) or any(doubt_about(run, each, values) for each in epochs)
    ):
        return BY_INDEX
    return values


def compares_across_loaders(run: Run, identity: Identity) -> bool:
    """In a trace of format 1, a content depends on the collator."""
    return identity.basis != "content" or run.info.contents == CONTENTS_VERSION

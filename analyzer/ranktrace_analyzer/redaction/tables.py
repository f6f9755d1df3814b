"""Reduces the columns that the format marks so, other than those of token rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from ranktrace.format.events import PassBegan
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.samples.indices import keyed_passes
from ranktrace_analyzer.derived.tokens.consumers import consumer_of, ranges_matter
from ranktrace_analyzer.redaction.names import public_collection_name, public_column_name, public_roles
from ranktrace_analyzer.redaction.scope import Scope


@dataclass
class Owner:
    """The rank whose rows are being reduced, and what is known of it beforehand."""

    scope: Scope
    rank: int
    structures: dict[int, int]  # the new id of each
    keyed: list[int]  # its passes that drew keys
    view_bounds: dict[int, int]  # the indices of each of its views lie below this
    classes: dict[int, tuple[int, list[int]]]  # by pass: the outputs of its loss, and the labels that it ignores


class Reducer(NamedTuple):
    gives: tuple[str, ...]
    needs: tuple[str, ...]  # besides those that it gives
    reduce: Callable[[Owner, pl.DataFrame], pl.DataFrame]  # gives the frame with those columns replaced


def owner_of(scope: Scope, rank: int, structures: dict[int, int]) -> Owner:
    run = scope.run
    owner = Owner(scope, rank, structures, [], {}, {})
    for event in run.processes[rank].all(PassBegan):
        each, epoch = passes(run)[rank, event.id], epoch_of_pass(run).get((rank, event.id))
        is_keyed = (rank, each.id) in keyed_passes(run)
        if is_keyed:
            owner.keyed.append(each.id)
        if event.view is not None:
            longest = max((length or 0 for _, length, _ in each.roots), default=0)
            owner.view_bounds[event.view] = 0 if is_keyed else longest
        losses = consumer_of(run, epoch.loader).class_losses if epoch and ranges_matter(run) else []
        if losses:
            ignored = sorted({loss.ignore for loss in losses})
            owner.classes[each.id] = max(loss.classes for loss in losses), ignored
    return owner


def _renamed(frame: pl.DataFrame, column: str, rename: Callable[[str], str]) -> pl.DataFrame:
    names = {name: rename(name) for name in frame[column].drop_nulls().unique(maintain_order=True)}
    return frame.with_columns(pl.col(column).replace(names)) if names else frame


def _structures(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(pl.col("structure").replace_strict(owner.structures, default=-1, return_dtype=pl.Int32))


def _index(column: str) -> Reducer:
    def reduce(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
        if not owner.keyed:
            return frame
        return frame.with_columns(
            pl.when(pl.col("pass_id").is_in(owner.keyed)).then(-1).otherwise(column).alias(column)
        )

    return Reducer((column,), ("pass_id",), reduce)


def _classes(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
    """Only that a label is out of range is kept."""
    label = pl.col("label")
    marks = [pl.lit(None, pl.Int64)]
    for pass_id in owner.classes.keys() & set(frame["pass_id"].unique()):
        outputs, ignored = owner.classes[pass_id]
        is_wrong = ~label.is_between(0, outputs - 1) & ~label.is_in(ignored)
        marks.append(pl.when(pl.col("pass_id") == pass_id, is_wrong).then(pl.lit(max(outputs, *ignored) + 1, pl.Int64)))
    return frame.with_columns(label=pl.coalesce(marks))


def _roles(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
    return _renamed(frame, "roles", public_roles)


def _column_names(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
    return _renamed(frame, "name", lambda name: public_column_name(owner.scope.run, name, owner.scope.number))


def _collection_names(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
    return _renamed(frame, "name", lambda name: public_collection_name(name, owner.scope.number))


def _view_indices(owner: Owner, frame: pl.DataFrame) -> pl.DataFrame:
    bound = pl.col("view").replace_strict(owner.view_bounds, default=0, return_dtype=pl.Int64)
    return frame.with_columns(
        sample=pl.when(pl.col("sample").is_between(0, bound, "left")).then("sample").otherwise(-1)
    )


REDUCERS: dict[str, list[Reducer]] = {
    "batches": [Reducer(("structure",), (), _structures)],
    "samples": [
        _index("position"),
        _index("sample"),
        Reducer(("label",), ("pass_id",), _classes),
        Reducer(("roles",), (), _roles),
    ],
    "values": [Reducer(("name",), (), _column_names)],
    "records": [Reducer(("name",), (), _collection_names), Reducer(("roles",), (), _roles)],
    "views": [Reducer(("sample",), ("view",), _view_indices)],
}

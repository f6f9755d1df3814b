"""Which values come more than once among more deliveries than memory holds."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.parallel.pieces import Pieces


class Repeats(NamedTuple):
    distinct: int
    again: np.ndarray  # each value that comes more than once, ascending


def distinct_and_repeated(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both ascending. A sort takes far less memory than a hash table."""
    ordered = np.sort(keys)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first], ordered[:-1][is_first[:-1] & ~is_first[1:]]


def keys_by_partition(rows: Pieces, key: pl.Expr, together: pl.Expr | None = None) -> Pieces:
    """One column, `key`. `together` is a function of that column whose equal values must share a group."""
    columns = dict.fromkeys(key.meta.root_names())
    by = pl.col("key") if together is None else together
    return rows.partitioned(by, *columns, change=lambda frame: frame.select(key=key))


def _repeats_in(frame: pl.DataFrame) -> Repeats:
    distinct, again = distinct_and_repeated(frame["key"].to_numpy())
    return Repeats(len(distinct), again)


def repeats_of(rows: Pieces, key: pl.Expr) -> Repeats:
    found = keys_by_partition(rows, key).map(_repeats_in)
    return Repeats(sum(each.distinct for each in found), np.sort(np.concatenate([each.again for each in found])))


def is_among(key: pl.Expr, values: np.ndarray) -> pl.Expr:
    return key.is_in(pl.Series(values).implode())

"""Which samples each rank was given in an epoch, in order."""

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.passes import Pass, passes
from ranktrace_analyzer.derived.loaders.steps import step_of
from ranktrace_analyzer.derived.samples.indices import keyed_passes
from ranktrace_analyzer.reading.run import Run, derived

# A sample as one number: its root dataset's place, above its index there.
PART_SHIFT = 44
ROOT_INDEX = pl.col("part").cast(pl.Int64) * 2**PART_SHIFT + pl.col("sample")

_USUAL = ("batch", "slot", "row", "position", "part", "sample", "content", "tag")
_FROM_FEEDER = ("position", "part", "sample", "roles")


@derived
def _index(run: Run) -> tuple[np.ndarray | None, dict[tuple[int, int], tuple[int, int]]]:
    """The order that sorts the samples table, if it needs sorting, and where each pass then lies."""
    keys = run.table("samples", "pass_id", "batch")
    rank, pass_id, batch = (column.to_numpy() for column in keys)
    owner = (rank.astype(np.int64) << 32) + pass_id
    steps = np.diff(owner)
    order = None
    if (steps < 0).any() or ((steps == 0) & (batch[1:] < batch[:-1])).any():
        order = keys.select(pl.arg_sort_by("rank", "pass_id", "batch", maintain_order=True)).to_series().to_numpy()
        owner = owner[order]
        steps = np.diff(owner)
    edges = [0, *(np.flatnonzero(steps) + 1).tolist(), len(owner)] if len(owner) else []
    return order, {divmod(int(owner[start]), 2**32): (start, end - start) for start, end in zip(edges, edges[1:])}


def of_passes(run: Run, chosen: list[Pass], *columns: str) -> pl.DataFrame:
    """The rows of the samples table for these passes. Where they drew keys, `position` and `sample` are -1."""
    rows = as_recorded(run, chosen, *columns)
    numbers = [name for name in columns if name in ("position", "sample")]
    if numbers and any((each.rank, each.id) in keyed_passes(run) for each in chosen):
        return rows.with_columns(pl.repeat(-1, len(rows), dtype=pl.Int64).alias(name) for name in numbers)
    return rows


def as_recorded(run: Run, chosen: list[Pass], *columns: str) -> pl.DataFrame:
    table = run.table("samples", *columns)
    order, spans = _index(run)
    own = [spans[each.rank, each.id] for each in chosen if (each.rank, each.id) in spans]
    if order is not None:
        return table[np.concatenate([order[:0], *(order[start : start + size] for start, size in own)])]
    if sum(size for _, size in own) == len(table):
        return table
    return pl.concat([table.clear(), *(table.slice(*span) for span in own)], rechunk=True)


@derived
def _feeders(run: Run) -> dict[tuple[int, int], Pass]:
    return {(each.rank, outer): each for each in passes(run).values() for outer in each.info.feeds}


def _dispatched(run: Run, epoch: Epoch, feeder: Pass, columns: list[str]) -> pl.DataFrame:
    """One rank fetched for all, so only it knows the indices. The nth copy of a content is the nth that it fetched."""
    known = [name for name in columns if name in _FROM_FEEDER]
    own = dict.fromkeys(["batch", "slot", "content", "tag", *(name for name in columns if name not in known)])
    copy = pl.int_range(pl.len()).over("content", "tag")
    fetched = of_passes(run, [feeder], "content", "tag", *known).drop("rank").filter(pl.col("content") != 0)
    copies = fetched.group_by("content", "tag").agg(copies=pl.len())
    return (
        of_passes(run, list(epoch.passes.values()), *own)
        .sort("batch", "rank", "slot")
        .join(copies, ["content", "tag"], "left", maintain_order="left")
        .with_columns(copy=copy % pl.col("copies"))  # padding repeats samples from the start
        .join(fetched.with_columns(copy=copy), ["content", "tag", "copy"], "left")
        .with_columns(pl.col(name).fill_null(0 if name == "part" else -1) for name in known if name != "roles")
        .sort("rank", "batch", "slot")
        .select("rank", *columns)
    )


def deliveries(run: Run, epoch: Epoch, *columns: str) -> pl.DataFrame:
    """`rank` and some columns of the samples table, sorted by rank, batch and slot."""
    wanted = list(columns or _USUAL)
    # A bundle has too little content for that join, so it holds the result.
    if epoch.first.info.source == "dispatch" and run.has_values:
        feeders = (_feeders(run).get((rank, each.id)) for rank, each in epoch.passes.items())
        if feeder := next(filter(None, feeders), None):
            return _dispatched(run, epoch, feeder, wanted)
    return of_passes(run, list(epoch.passes.values()), *wanted)


def has_indices(run: Run, epoch: Epoch) -> bool:
    """Whether its samples were drawn by index: not from a stream, and not by key."""
    return not epoch.first.info.stream and not (deliveries(run, epoch, "position")["position"] == -1).all()


def place_of(run: Run, epoch: Epoch, rank: int, batch: int) -> str:
    """Where a witness lies, for `Finding.where`."""
    step = step_of(run, rank, epoch.passes[rank].id, batch) if epoch.phase == "train" else None
    return f"{epoch.where}, rank {rank}, batch {batch}" + ("" if step is None else f", step {step}")

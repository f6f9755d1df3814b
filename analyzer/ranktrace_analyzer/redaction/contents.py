"""What stands in for a sample's digest in a bundle: a number made from its index, where every visit found it the same.

So a bundle shows that an index names one sample on every rank, or on each rank another. It never shows that two
indices hold equal samples: among short ones, such as single tokens, that pattern is the text.
"""

from collections import defaultdict

import numpy as np
import polars as pl

from ranktrace.format.digest import mix
from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass, loaders
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX, deliveries
from ranktrace_analyzer.reading.run import Run, derived

_PLACE = ("pass_id", "batch", "slot")
_DRAWN = ("position", "part", "sample", "roles")


def _is_steady(keys: np.ndarray, contents: np.ndarray) -> bool:
    """Whether each key has only one content. Pairs are counted as single numbers, which takes little memory."""
    distinct = pl.Series(keys).n_unique()
    return distinct == len(keys) or distinct == pl.Series(mix(keys) + contents).n_unique()


@derived
def _datasets(run: Run) -> dict[tuple[int, int], int]:
    """By rank and pass id: a number for its dataset, which is its own on each rank if ranks disagree on it."""
    groups: dict[tuple[object, ...], list[Epoch]] = defaultdict(list)
    for loader in loaders(run):
        for epoch in loader.epochs:
            groups[loader, epoch.first.roots].append(epoch)
    found = {}
    for number, group in enumerate(groups.values()):
        frames = (deliveries(run, epoch, "part", "sample", "content") for epoch in group)
        visits = pl.concat(
            own.filter(pl.col("sample") >= 0).select("rank", "content", key=ROOT_INDEX) for own in frames
        )
        keys, contents = visits["key"].to_numpy().view(np.uint64), visits["content"].to_numpy()
        is_shared = _is_steady(keys, contents)
        if is_shared or _is_steady(mix(keys) + visits["rank"].to_numpy().astype(np.uint64), contents):
            for epoch in group:
                for rank, each in epoch.passes.items():
                    found[rank, each.id] = number * run.world + (0 if is_shared else rank)
    return found


def with_content_numbers(run: Run, rank: int, key: int, frame: pl.DataFrame) -> pl.DataFrame:
    pass_ids, places = np.unique(frame["pass_id"].to_numpy(), return_inverse=True)
    datasets = np.array([_datasets(run).get((rank, pass_id), -1) for pass_id in pass_ids.tolist()], np.int64)
    numbers = mix(datasets.view(np.uint64))[places] + frame.select(ROOT_INDEX).to_series().to_numpy().view(np.uint64)
    is_known = (datasets[places] >= 0) & (frame["sample"].to_numpy() >= 0) & (frame["content"].to_numpy() != 0)
    return frame.with_columns(content=pl.Series(np.where(is_known, numbers + np.uint64(key), np.uint64(0))))


@derived
def _dispatched(run: Run) -> dict[int, pl.DataFrame]:
    """By rank: the samples that one rank fetched for all, with the indices that only it drew."""
    found = dict.fromkeys(epoch for epoch in epoch_of_pass(run).values() if epoch.first.info.source == "dispatch")
    if not found:
        return {}
    drawn = pl.concat(deliveries(run, epoch, *_PLACE, *_DRAWN) for epoch in found)
    return {rank: own.drop("rank") for (rank,), own in drawn.partition_by("rank", as_dict=True).items()}


def with_dispatched_indices(run: Run, rank: int, frame: pl.DataFrame) -> pl.DataFrame:
    """In a trace they are found by content."""
    drawn = _dispatched(run).get(rank)
    if drawn is None:
        return frame
    joined = frame.join(drawn, _PLACE, "left", suffix="_drawn", maintain_order="left")
    return joined.with_columns(pl.coalesce(f"{name}_drawn", name).alias(name) for name in _DRAWN).select(frame.columns)

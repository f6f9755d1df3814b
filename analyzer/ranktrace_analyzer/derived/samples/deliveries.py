"""Which samples each rank was given in an epoch, in order."""

from collections.abc import Collection

import polars as pl

from ranktrace_analyzer.derived.loaders.by_pass import Spans, spans_of
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.passes import Pass, passes
from ranktrace_analyzer.derived.loaders.steps import step_of
from ranktrace_analyzer.derived.samples.indices import keyed_passes
from ranktrace_analyzer.derived.samples.stored import joined, no_samples, sample_spans
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run, derived

# A sample as one number: its root dataset's place, above its index there.
PART_SHIFT = 44
ROOT_INDEX = pl.col("part").cast(pl.Int64) * 2**PART_SHIFT + pl.col("sample")

_USUAL = ("batch", "slot", "row", "position", "part", "sample", "content", "tag")
_FROM_FEEDER = ("position", "part", "sample", "roles")


def _recorded_spans(run: Run, chosen: Collection[Pass]) -> Spans:
    return {(each.rank, each.id): sample_spans(run).get((each.rank, each.id), []) for each in chosen}


def _spans_of_passes(run: Run, chosen: Collection[Pass]) -> Spans:
    """Where the passes drew keys, `position` and `sample` are -1."""
    spans = _recorded_spans(run, chosen)
    if keyed_passes(run).isdisjoint(spans):
        return spans
    return {
        key: [span._replace(piece=span.piece._replace(unknown=("position", "sample"))) for span in own]
        for key, own in spans.items()
    }


def of_passes(run: Run, chosen: Collection[Pass], *columns: str) -> pl.DataFrame:
    return joined(run, _spans_of_passes(run, chosen)).read("rank", *columns)


def as_recorded(run: Run, chosen: Collection[Pass], *columns: str) -> pl.DataFrame:
    return joined(run, _recorded_spans(run, chosen)).read("rank", *columns)


@derived
def _feeders(run: Run) -> dict[tuple[int, int], Pass]:
    return {(each.rank, outer): each for each in passes(run).values() for outer in each.info.feeds}


def _dispatched(run: Run, epoch: Epoch, feeder: Pass) -> pl.DataFrame:
    """One rank fetched for all, so only it knows the indices. The nth copy of a content is the nth that it fetched."""
    own = [name for name in no_samples(run).columns if name not in ("rank", *_FROM_FEEDER)]
    copy = pl.int_range(pl.len()).over("content", "tag")
    fetched = of_passes(run, [feeder], "content", "tag", *_FROM_FEEDER).drop("rank").filter(pl.col("content") != 0)
    copies = fetched.group_by("content", "tag").agg(copies=pl.len())
    return (
        of_passes(run, epoch.passes.values(), *own)
        .sort("batch", "rank", "slot")
        .join(copies, ["content", "tag"], "left", maintain_order="left")
        .with_columns(copy=copy % pl.col("copies"))  # padding repeats samples from the start
        .join(fetched.with_columns(copy=copy), ["content", "tag", "copy"], "left")
        .with_columns(pl.col(name).fill_null(0 if name == "part" else -1) for name in ("position", "part", "sample"))
        .sort("rank", "batch", "slot")
        .select(no_samples(run).columns)
    )


@derived
def delivery_spans(run: Run, epoch: Epoch) -> Spans:
    # A bundle has too little content for the dispatcher's join, so it holds the result.
    if epoch.first.info.source == "dispatch" and run.has_values:
        feeders = (_feeders(run).get((rank, each.id)) for rank, each in epoch.passes.items())
        if feeder := next(filter(None, feeders), None):
            return spans_of(_dispatched(run, epoch, feeder), run.workers.scratch)
    return _spans_of_passes(run, epoch.passes.values())


def delivered(run: Run, epoch: Epoch, ranks: Collection[int] | None = None) -> Pieces:
    """`rank` and the columns of the samples table, sorted by rank, batch and slot. Of all ranks, or of these."""
    spans = delivery_spans(run, epoch)
    if ranks is None:
        return joined(run, spans)
    keys = ((rank, epoch.passes[rank].id) for rank in sorted(ranks) if rank in epoch.passes)
    return joined(run, {key: spans[key] for key in keys if key in spans})


def deliveries(run: Run, epoch: Epoch, *columns: str) -> pl.DataFrame:
    """`rank` and some columns of `delivered`, held whole."""
    return delivered(run, epoch).read("rank", *(columns or _USUAL))


@derived
def has_indices(run: Run, epoch: Epoch) -> bool:
    """Whether its samples were drawn by index: not from a stream, and not by key."""
    return not epoch.first.info.stream and delivered(run, epoch).total(pl.col("position") != -1) > 0


def place_of(run: Run, epoch: Epoch, rank: int, batch: int) -> str:
    """Where a witness lies, for `Finding.where`."""
    step = step_of(run, rank, epoch.passes[rank].id, batch) if epoch.phase == "train" else None
    return f"{epoch.where}, rank {rank}, batch {batch}" + ("" if step is None else f", step {step}")

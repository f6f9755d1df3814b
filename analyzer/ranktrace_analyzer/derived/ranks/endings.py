"""Where each rank was when its trace ends."""

from dataclasses import dataclass

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass
from ranktrace_analyzer.derived.ranks.failures import fatal_failures, line_of
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.findings.evidence import Lines
from ranktrace_analyzer.findings.wording import name_numbers, name_ranks
from ranktrace_analyzer.reading.run import Run, derived

_SHOWN_GROUPS = 8


@dataclass(frozen=True)
class Stop:
    doing: str  # "waiting in all_gather at train.py:40"
    epoch: Epoch | None = None
    batch: int = -1  # the last that it was given


def _open_collectives(run: Run) -> dict[int, str]:
    rows = run.table("collectives", "collective", "state", "op", "site")
    left = rows.filter(state="exit").group_by("rank").agg(left=pl.col("collective").max())
    last = rows.filter(state="enter").group_by("rank").last().join(left, "rank", "left")
    waiting = last.filter(pl.col("collective") > pl.col("left").fill_null(-1))
    return {rank: f"waiting in {op} at {site}" for rank, op, site in waiting.select("rank", "op", "site").iter_rows()}


@derived
def stops(run: Run) -> dict[int, Stop]:
    waiting, failures = _open_collectives(run), {failure.rank: failure for failure in fatal_failures(run)}
    last = run.table("batches", "pass_id", "batch", "time").sort("time").group_by("rank").last()
    places = {rank: (pass_id, batch, time) for rank, pass_id, batch, time in last.iter_rows()}
    found = {}
    for rank, process in run.processes.items():
        pass_id, batch, time = places.get(rank, (-1, -1, 0.0))
        stalls = [event for event in process.events("stall") if event["time"] > time]
        if rank in waiting:
            doing = waiting[rank]
        elif rank in failures:
            doing = f"{'waiting' if failures[rank].waited else 'failed'} at {failures[rank].line}"
        elif process.ended:
            doing = "exited"
        else:
            doing = f"stuck at {line_of(stalls[-1]['frames'])}" if stalls else "running"
        found[rank] = Stop(doing, epoch_of_pass(run).get((rank, pass_id)), batch)
    return found


def batch_samples(run: Run, epoch: Epoch, rank: int, batch: int) -> list[int]:
    own = deliveries(run, epoch, "batch", "sample").filter(pl.col("sample") >= 0, rank=rank, batch=batch)
    return own["sample"].to_list()


def describe_batch(run: Run, rank: int, stop: Stop) -> str:
    """`batch 3 of train epoch 1 (samples 4 and 9)`."""
    if stop.epoch is None:
        return "no batch"
    samples = batch_samples(run, stop.epoch, rank, stop.batch)
    held = f" ({name_numbers('sample', samples)})" if samples else ""
    return f"batch {stop.batch} of {stop.epoch.loader.name} {stop.epoch.label}{held}"


def describe_stops(run: Run) -> Lines:
    """One line for each place, the rarest first: the odd rank out is usually the cause."""
    groups: dict[Stop, list[int]] = {}
    for rank, stop in stops(run).items():
        groups.setdefault(stop, []).append(rank)
    lines = []
    for stop, ranks in sorted(groups.items(), key=lambda entry: len(entry[1]))[:_SHOWN_GROUPS]:
        whose = f" on rank {ranks[0]}" if len(ranks) > 1 and stop.epoch else ""
        lines.append(f"{name_ranks(ranks)}: {stop.doing}, after {describe_batch(run, ranks[0], stop)}{whose}")
    return Lines(lines)

"""Where each rank was when its trace ends, or while others waited for it in a collective."""

from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from ranktrace.format.events import Stall
from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.ranks.failures import failures_of, fatal_failures, gave_up_waiting, line_of
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.reading.run import Run, derived

LONG_STALL_SECONDS = 30  # ranks often wait a while for one that saves a checkpoint
_FLUSH_SECONDS = 2  # a stall that is older than the last flushes has ended


@dataclass(frozen=True)
class Doing:
    state: Literal["in collective", "waiting", "failed", "exited", "stuck", "running"]
    site: str = ""
    what: str = ""  # the collective, or the type of the exception
    seconds: float = 0  # for which it was stuck, at least


@dataclass(frozen=True)
class Ending:
    doing: Doing
    epoch: Epoch | None = None
    batch: int = -1  # the last that it was given


def _last_if_open(rows: pl.DataFrame) -> pl.DataFrame:
    left = rows.filter(state="exit").group_by("rank").agg(left=pl.col("collective").max())
    last = rows.filter(state="enter").group_by("rank").last().join(left, "rank", "left")
    return last.filter(pl.col("collective") > pl.col("left").fill_null(-1))


def _open_collectives(run: Run) -> dict[int, Doing]:
    waiting = run.collect(_last_if_open, "collectives", "collective", "state", "op", "site")
    return {
        rank: Doing("in collective", site, op) for rank, op, site in waiting.select("rank", "op", "site").iter_rows()
    }


def _last_shared_step(run: Run) -> float:
    """When ranks that share gradients made their last step but one. None of them was stuck before that."""
    synced = [(each.rank, each.id) for each in passes(run).values() if each.synced and not each.joined]
    places = pl.DataFrame(synced, {"rank": pl.Int32, "pass_id": pl.Int32}, orient="row")

    def last_but_one(updates: pl.DataFrame) -> pl.DataFrame:
        steps = updates.filter(kind="step").join(places, ["rank", "pass_id"])
        return steps.group_by("rank").agg(pl.col("time").sort().shift(1).last())

    earlier = run.collect(last_but_one, "updates", "kind", "pass_id", "time")
    return earlier.select(pl.col("time").max()).item() or 0.0


def _latest(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.sort("time").group_by("rank").last()


@derived
def endings(run: Run) -> dict[int, Ending]:
    waiting, failures = _open_collectives(run), {failure.rank: failure for failure in fatal_failures(run)}
    last = run.collect(_latest, "batches", "pass_id", "batch", "time")
    places = {rank: (pass_id, batch, time) for rank, pass_id, batch, time in last.iter_rows()}
    last_shared, found = _last_shared_step(run), {}
    # A rank may have stalled as it started up, and then gone on with no loader of its own.
    acts = pl.concat(run.collect(_latest, name, "time") for name in ("calls", "updates", "collectives"))
    active = dict(acts.group_by("rank").agg(pl.col("time").max()).iter_rows())
    for rank, process in run.processes.items():
        pass_id, batch, time = places.get(rank, (-1, -1, 0.0))
        stalls = [stall for stall in process.all(Stall) if stall.time > max(time, last_shared, active.get(rank) or 0)]
        if rank in waiting:
            doing = waiting[rank]
        elif rank in failures:
            doing = Doing("waiting" if failures[rank].waited else "failed", failures[rank].line)
        elif process.ended:
            doing = Doing("exited")
        else:
            doing = Doing("stuck", line_of(stalls[-1].frames)) if stalls else Doing("running")
        found[rank] = Ending(doing, epoch_of_pass(run).get((rank, pass_id)), batch)
    return found


def long_stall(run: Run, rank: int) -> Stall | None:
    """In which a rank's trace ends."""
    process = run.processes[rank]
    last = process.all(Stall)[-1:] if not process.ended else []
    is_last = (stall for stall in last if stall.time > process.last_time - _FLUSH_SECONDS)
    return next((stall for stall in is_last if stall.seconds >= LONG_STALL_SECONDS), None)


def last_samples(run: Run, rank: int) -> list[int]:
    """The root indices in a rank's last batch."""
    ending = endings(run)[rank]
    if ending.epoch is None:
        return []
    own = deliveries(run, ending.epoch, "batch", "sample").filter(pl.col("sample") >= 0, rank=rank, batch=ending.batch)
    return own["sample"].to_list()


def doing_instead(run: Run, rank: int, last: dict[str, Any] | None, since: float, gave_up: bool) -> Doing | None:
    """What a rank did while others waited, given its `last` entry. None if its trace may merely stop too early."""
    process, failures = run.processes[rank], failures_of(run, rank)
    if process.cut:
        return None
    earliest = max(since, last["time"] if last else 0, process.last_time - _FLUSH_SECONDS)
    stall = next((stall for stall in process.all(Stall)[-1:] if stall.time > earliest), None)
    if failures and not gave_up_waiting(failures[0]):
        return Doing("failed", line_of(failures[0].frames), failures[0].type)
    if last and (last["left"] == "error" or (last["left"] is None and stall)):
        return Doing("in collective", last["site"], last["op"])
    if failures:
        return Doing("waiting", line_of(failures[0].frames))
    if process.ended:
        return Doing("exited")
    if stall and (gave_up or stall.seconds >= LONG_STALL_SECONDS):
        return Doing("stuck", line_of(stall.frames), seconds=stall.seconds)
    return None

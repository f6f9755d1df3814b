"""A rank that leaves out a backward pass leaves out its all-reduce, and its peers pair theirs with the next."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.steps import BATCH, PASS, updates
from ranktrace_analyzer.derived.ranks.failures import fatal_failures, has_failed
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.findings.outcomes import Finding, Severity
from ranktrace_analyzer.findings.wording import name_numbers, name_ranks
from ranktrace_analyzer.reading.run import Run


def _finding(run: Run, epoch: Epoch, lacking: pl.DataFrame, rest: str, severity: Severity) -> Finding:
    rank, batch = lacking["rank"][0], lacking["batch"][0]
    samples = deliveries(run, epoch, "batch", "sample").filter(pl.col("sample") >= 0, rank=rank, batch=batch)["sample"]
    held = f" ({name_numbers('sample', samples)})" if len(samples) else ""
    return Finding(
        f"rank {rank} made no backward pass for batch {batch}{held}, {rest}",
        severity,
        ranks=lacking["rank"].unique().to_list(),
        dataset=epoch.loader.name,
        samples=samples,
        where=f"{epoch.where}, rank {rank}, batch {batch}",
        help="let all ranks agree to skip, with an `all_reduce` of a flag, or call `backward` on the loss times zero",
    )


def _unwitnessed(run: Run, lacking: pl.DataFrame, given: pl.DataFrame, made: pl.DataFrame) -> pl.DataFrame:
    """Those that no peer's trace reaches, in a run that died with no exception. A kill takes a rank's last second."""
    if not has_failed(run) or not all(failure.waited for failure in fatal_failures(run)):
        return lacking.clear()
    # A loop that adds up several batches' losses has as many batches with no backward pass as with one.
    if 2 * len(lacking) >= len(made):
        return lacking.clear()
    called = run.table("calls", "pass_id", "batch", "grad", "matched").filter("grad", "matched")
    alone = given.group_by("batch").len().filter(len=1)
    return lacking.join(called, BATCH, "semi", maintain_order="left").join(
        alone, "batch", "semi", maintain_order="left"
    )


def skipped_backward(run: Run, epoch: Epoch) -> Finding | None:
    members = epoch.passes.values()
    if epoch.phase != "train" or not any(each.synced for each in members) or any(each.joined for each in members):
        return None
    has_ended = not has_failed(run) and all(process.ended for process in run.processes.values())
    if has_ended and len({each.steps for each in members}) == 1:
        return None
    if len(members) == run.world and len({each.backwards for each in members}) == 1:
        return None
    places = pl.DataFrame([(each.rank, each.id) for each in members], dict.fromkeys(PASS, pl.Int32), orient="row")
    made, stepped = (updates(run, kind).join(places, PASS) for kind in ("backward", "step"))
    given = run.table("batches", "pass_id", "batch").join(places, PASS)
    # Only a rank that went on has left one out, and only the batch that ends a step shares gradients.
    went_on = given.join(made.group_by("rank").agg(last=pl.col("batch").max()), "rank")
    lacking = went_on.filter(pl.col("batch") < pl.col("last")).join(made, ["rank", "batch"], "anti")
    seen = lacking.join(made, "batch", "semi").join(stepped, "batch", "semi").sort("batch", "rank")
    if len(seen):
        others = name_ranks(made.filter(batch=seen["batch"][0])["rank"])
        return _finding(run, epoch, seen, f"and {others} did: from there on, their gradients are out of step", "error")
    if len(unseen := _unwitnessed(run, lacking.sort("batch", "rank"), given, made)):
        return _finding(run, epoch, unseen, "and then the run died; the other ranks' traces stop before it", "warning")
    return None

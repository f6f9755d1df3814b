"""For `peer-batch-mismatch`: a peer that is sent its batches, and trains on an old one."""

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.loaders.layout import broadcast_counts, broadcast_inputs
from ranktrace_analyzer.derived.loaders.steps import of_loader
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables


def _fed_steps(run: Tables) -> pl.DataFrame:
    return broadcast_inputs(run).filter("grad").unique(["rank", "step"], keep="first", maintain_order=True)


@derived
def _stale_steps(run: Run) -> pl.DataFrame:
    is_stale = pl.col("received") == pl.col("received").shift().over("rank")
    return pl.concat(run.summarise(lambda share: _fed_steps(share).filter(is_stale), "calls", "collectives"))


def stale_broadcast(run: Run, loader: Loader) -> Finding | None:
    if not len(broadcast_counts(run)) or not len(stale := _stale_steps(run)):
        return None
    calls = of_loader(run.table("calls", "pass_id", "batch", "step", "grad", "received").filter("grad"), loader)
    firsts = calls.unique(["rank", "step"], keep="first", maintain_order=True)
    has_moved = pl.any_horizontal(pl.col(name) != pl.col(name).shift().over("rank") for name in ("pass_id", "batch"))
    is_constant = (pl.col("received") >= 0) & (pl.col("received") == pl.col("received").shift().over("rank"))
    moved = firsts.filter(has_moved, ~is_constant).select("step", root="rank")
    if not len(wrong := stale.join(moved, ["root", "step"], maintain_order="left")):
        return None
    first = wrong.row(0, named=True)
    site = run.table("collectives", "collective", "site").filter(rank=first["rank"], collective=first["received"])
    steps = count_of(_fed_steps(run)["step"].n_unique(), "step")
    return Finding(
        f"rank {first['rank']} trains on the input of an earlier broadcast in "
        f"{len(wrong.filter(rank=first['rank'])):,} of {steps}, while rank {first['root']} has gone on to a new batch",
        ranks=wrong["rank"].unique().to_list(),
        dataset=loader.name,
        count=wrong["step"].n_unique(),
        where=f"{site['site'][0]}, rank {first['rank']}, step {first['step']}",
        help="broadcast every field of every batch, and give the model the tensors that were just received",
    )

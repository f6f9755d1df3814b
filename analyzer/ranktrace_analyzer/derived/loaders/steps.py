"""A loader's batches, each with the optimizer step that used it."""

from collections import Counter

import polars as pl

from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.reading.run import Run, derived

PASS = ("rank", "pass_id")
BATCH = (*PASS, "batch")

MOST_STEPS_A_BATCH = 8  # a GAN's critic or a policy takes a few steps on one batch
MOST_WARM_UP_STEPS = 8  # a job may compile or size its model on made-up batches first


@derived
def updates(run: Run, kind: str) -> pl.DataFrame:
    """The batch and step of each `backward` pass, or of each optimizer `step`."""
    return run.table("updates", "kind", "pass_id", "batch", "step").filter(kind=kind).drop("kind")


@derived
def _with_steps(run: Run) -> pl.DataFrame:
    """A loop that prefetches is given a batch a step before it uses it, so a model call that took the batch decides."""
    calls = run.table("calls", "pass_id", "batch", "step", "matched").filter("matched")
    used = calls.group_by(BATCH).agg(used=pl.col("step").min())
    joined = run.table("batches", "pass_id", "batch", "step", "samples").join(used, BATCH, "left")
    return joined.with_columns(step=pl.coalesce("used", "step"), used=pl.col("used").is_not_null())


def of_loader(table: pl.DataFrame, loader: Loader) -> pl.DataFrame:
    """Its rows of a table, in their order, with `epoch`."""
    members = [(rank, each.id, epoch.number) for epoch in loader.epochs for rank, each in epoch.passes.items()]
    epochs = pl.DataFrame(members, dict.fromkeys((*PASS, "epoch"), pl.Int32), orient="row")
    return table.join(epochs, PASS, maintain_order="left")


def batches_of(run: Run, loader: Loader) -> pl.DataFrame:
    """`rank`, `pass_id`, `batch`, `epoch`, `step`, its number of `samples`, and whether a model `used` it."""
    return of_loader(_with_steps(run), loader)


def step_of(run: Run, rank: int, pass_id: int, batch: int) -> int | None:
    found = _with_steps(run).filter(rank=rank, pass_id=pass_id, batch=batch)
    return found["step"][0] if len(found) and found["step"][0] != NO_STEP else None


@derived
def _learning_steps(run: Run) -> pl.DataFrame:
    """For each rank and step with gradients: the pass of its last call, and whether any call took a delivered batch."""
    calls = run.table("calls", "pass_id", "step", "grad", "matched").filter("grad")
    return calls.group_by("rank", "step").agg(pl.col("pass_id").last(), pl.col("matched").any())


def steps_taken(run: Run) -> int:
    """0 where fewer than two were seen."""
    steps = (updates(run, "step") if run.info.losses else _learning_steps(run))["step"].n_unique()
    return steps if steps > 1 else 0


@derived
def unseen_steps(run: Run) -> int:
    """At least how many steps trained on something other than the batches of a training loader."""
    if not steps_taken(run):
        return 0
    training = {key: epoch.passes[key[0]] for key, epoch in epoch_of_pass(run).items() if epoch.phase == "train"}
    supply: Counter[int] = Counter()
    for each in training.values():
        supply[each.rank] += each.batches
    steps: Counter[int] = Counter()
    copies: Counter[int] = Counter()  # steps on tensors that no loader delivered, which may be copies on a device
    strays: Counter[int] = Counter()  # those among them whose last batch was not for training
    loaderless: Counter[int] = Counter()  # steps that were taken before the training loader existed
    # A rank may be sent its batches. The sender's own steps then tell whether those were seen.
    received = run.table("collectives", "op", "root", "step").filter(pl.col("root") != pl.col("rank"), op="broadcast")
    own = _learning_steps(run).join(received, ["rank", "step"], "anti")
    counts = own.group_by("rank", "pass_id").agg(pl.len(), copies=(~pl.col("matched")).sum())
    for rank, pass_id, count, copied in counts.iter_rows():
        steps[rank] += count
        copies[rank] += copied
        if (rank, pass_id) not in epoch_of_pass(run):
            loaderless[rank] += count
        elif (rank, pass_id) not in training:
            strays[rank] += copied
    found = [0]
    for rank, count in steps.items():
        found.append(min(strays[rank], count - supply[rank]))
        if copies[rank] > MOST_STEPS_A_BATCH * supply[rank]:
            found.append(copies[rank] - supply[rank])
        if loaderless[rank] > MOST_WARM_UP_STEPS:
            found.append(loaderless[rank])
    return max(found)

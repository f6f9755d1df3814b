"""A loader's batches, each with the optimizer step that used it."""

from collections import Counter
from collections.abc import Callable

import polars as pl

from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables

PASS = ("rank", "pass_id")
BATCH = (*PASS, "batch")
# Of a loader's batches. One that no model took, in a step that took others, was read ahead or thrown away.
WAS_TRAINED = pl.col("used") | ~pl.col("used").any().over("rank", "step")

MOST_STEPS_A_BATCH = 8  # a GAN's critic or a policy takes a few steps on one batch
MOST_WARM_UP_STEPS = 8  # a job may compile or size its model on made-up batches first


@derived
def updates(run: Tables, kind: str) -> pl.DataFrame:
    """The batch and step of each `backward` pass, or of each optimizer `step`."""
    return run.table("updates", "kind", "pass_id", "batch", "step").filter(kind=kind).drop("kind")


@derived
def _with_steps(run: Tables) -> pl.DataFrame:
    """A loop that prefetches is given a batch a step before it uses it, so a model call that took the batch decides."""
    calls = run.table("calls", "pass_id", "batch", "step", "matched").filter("matched")
    used = calls.group_by(BATCH).agg(used=pl.col("step").min())
    joined = run.table("batches", "pass_id", "batch", "step", "samples").join(used, BATCH, "left")
    return joined.with_columns(step=pl.coalesce("used", "step"), used=pl.col("used").is_not_null())


def members_of(loader: Loader) -> pl.DataFrame:
    """The `rank`, `pass_id` and `epoch` of each of its passes."""
    members = [(rank, each.id, epoch.number) for epoch in loader.epochs for rank, each in epoch.passes.items()]
    return pl.DataFrame(members, dict.fromkeys((*PASS, "epoch"), pl.Int32), orient="row")


def of_loader(table: pl.DataFrame, loader: Loader) -> pl.DataFrame:
    """Its rows of a table, in their order, with `epoch`."""
    return table.join(members_of(loader), PASS, maintain_order="left")


def batches_of(run: Run, loader: Loader) -> pl.DataFrame:
    """`rank`, `pass_id`, `batch`, `epoch`, `step`, its number of `samples`, and whether a model `used` it."""
    return of_loader(_with_steps(run), loader)


def map_batches[Result](
    run: Run, loader: Loader, function: Callable[[pl.DataFrame], Result], *columns: str
) -> list[Result]:
    """`function` of `batches_of`, for a few ranks at a time, with these `columns` of the table too."""
    members = members_of(loader)

    def of_share(share: Tables) -> Result:
        batches = _with_steps(share).join(members, PASS, maintain_order="left")
        if columns:
            batches = batches.join(share.table("batches", *BATCH[1:], *columns), BATCH, maintain_order="left")
        return function(batches)

    return run.summarise(of_share, "batches", "calls")


def step_of(run: Run, rank: int, pass_id: int, batch: int) -> int | None:
    found = _with_steps(run.with_rank(rank, "batches", "calls")).filter(rank=rank, pass_id=pass_id, batch=batch)
    return found["step"][0] if len(found) and found["step"][0] != NO_STEP else None


@derived
def _learning_steps(run: Tables) -> pl.DataFrame:
    """For each rank and step with gradients: the pass of its last call, and whether any call took a delivered batch."""
    calls = run.table("calls", "pass_id", "step", "grad", "matched").filter("grad")
    return calls.group_by("rank", "step").agg(pl.col("pass_id").last(), pl.col("matched").any())


def ranges_of(steps: pl.Series) -> pl.DataFrame:
    """The `first` and `last` of each unbroken run among some steps. They are few, however long the training."""
    ordered = steps.unique().sort()
    return pl.DataFrame(
        {"first": ordered.filter(ordered.diff().ne_missing(1)), "last": ordered.filter(ordered.diff(-1).ne_missing(-1))}
    )


def count_steps(ranges: list[pl.DataFrame]) -> int:
    """How many lie in any of these `ranges_of`."""
    new = pl.max_horizontal("first", pl.col("last").cum_max().shift() + 1)
    return pl.concat(ranges).sort("first").select((pl.col("last") - new + 1).clip(0).sum()).item()


@derived
def optimizer_steps(run: Run) -> int:
    """How many distinct ones any rank took."""
    return count_steps(run.summarise(lambda share: ranges_of(updates(share, "step")["step"]), "updates"))


@derived
def steps_taken(run: Run) -> int:
    """0 where fewer than two were seen."""
    if run.info.losses:
        steps = optimizer_steps(run)
    else:
        steps = count_steps(run.summarise(lambda share: ranges_of(_learning_steps(share)["step"]), "calls"))
    return steps if steps > 1 else 0


def _steps_by_pass(run: Tables) -> pl.DataFrame:
    # A rank may be sent its batches. The sender's own steps then tell whether those were seen.
    received = run.table("collectives", "op", "root", "step").filter(pl.col("root") != pl.col("rank"), op="broadcast")
    own = _learning_steps(run).join(received, ["rank", "step"], "anti")
    return own.group_by(PASS).agg(pl.len(), copies=(~pl.col("matched")).sum())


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
    counts = pl.concat(run.summarise(_steps_by_pass, "calls", "collectives"))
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

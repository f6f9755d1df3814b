"""Samples by their loss: those of one step, and the worst of a run."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.loaders.steps import BATCH
from ranktrace_analyzer.derived.losses.batches import IS_LOSS, losses_of, numbers_of
from ranktrace_analyzer.derived.losses.samples import order_is_assumed, sample_losses
from ranktrace_analyzer.derived.losses.spikes import NEIGHBOURS
from ranktrace_analyzer.derived.tokens.strips import strips_of
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.evidence import Evidence, Lines, Table
from ranktrace_analyzer.findings.wording import count_of, percent
from ranktrace_analyzer.reading.run import Run

Section = tuple[str, list[Evidence]]

SHOWN_SAMPLES, SHOWN_TEXTS, SHOWN_BATCHES = 20, 3, 16
_BATCHES_AT_ONCE = 2**15
MEAN = pl.when(pl.col("count") > 0).then(pl.col("sum") / pl.col("count"))
_ASSUMED = "samples are named on the assumption that the collator keeps their order"


def describe_loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def name_sample(sample: dict[str, Any]) -> str:
    if sample["sample"] >= 0:
        return f"sample {sample['sample']}"
    return f"rank {sample['rank']}, batch {sample['batch']}, slot {sample['slot']}"


def _texts(run: Run, samples: pl.DataFrame) -> Iterator[Section]:
    for each in samples.head(SHOWN_TEXTS).iter_rows(named=True):
        if strips := strips_of(run, each["rank"], each["pass_id"], each["batch"], each["slot"]):
            yield name_sample(each), [*strips]


def _caption(run: Run, samples: pl.DataFrame, total: int) -> str:
    more = [f"and {total - SHOWN_SAMPLES:,} more"] if total > SHOWN_SAMPLES else []
    return "; ".join(more + [_ASSUMED] * order_is_assumed(run, samples))


def _batch_lines(numbers: pl.DataFrame) -> Lines:
    """The largest losses first."""
    losses = numbers.filter(IS_LOSS).sort("value", descending=True, maintain_order=True)
    lines = [
        f"rank {each['rank']}, batch {each['batch']}: loss {describe_loss(each['value'])}"
        + (", with no loss of each sample: it is fused, compiled or of another kind" if each["scored"] is None else "")
        for each in losses.head(SHOWN_BATCHES).iter_rows(named=True)
    ]
    if len(losses) > SHOWN_BATCHES:
        lines.append(f"and {len(losses) - SHOWN_BATCHES:,} more")
    norms = numbers.filter(~IS_LOSS).head(1)
    return Lines(
        lines + [f"gradient norm {describe_loss(each['value'])} on rank {each['rank']}" for each in norms.to_dicts()]
    )


def with_shares(run: Run, loader: Loader, chosen: pl.DataFrame, losses: pl.DataFrame) -> pl.DataFrame:
    """The `sample_losses` of some `chosen` among all the `losses` of their steps, with each one's `mean` and `share`.

    A sample's share is of the sum of what `backward` was called on, over the step's batches and ranks.
    """
    wholes = losses.group_by("step").agg(whole=pl.col("value").sum())
    own = sample_losses(run, loader, chosen).join(wholes, "step", maintain_order="left")
    part = pl.col("sum") / pl.col("sum").sum().over("rank", "entry") * pl.col("value")
    return own.with_columns(mean=MEAN, share=(part / pl.col("whole")).fill_nan(None))


def by_share(samples: pl.DataFrame) -> pl.DataFrame:
    """The largest first, after any whose loss is not finite."""
    is_broken = ~pl.col("sum").is_finite()
    return samples.sort(is_broken, "share", "mean", descending=True, nulls_last=True, maintain_order=True)


def step_losses(run: Run, step: int, rank: int | None) -> Iterator[Section]:
    for loader in training_loaders(run):
        numbers = numbers_of(run, loader).filter(step=step)
        chosen = numbers if rank is None else numbers.filter(rank=rank)
        if not len(chosen):
            continue
        yield f"{loader.name} losses", [_batch_lines(chosen)]
        own = by_share(with_shares(run, loader, chosen.filter(IS_LOSS), numbers.filter(IS_LOSS)))
        rows = {"": ["rank", "batch", "share", "loss", "positions"]}
        for number, each in enumerate(own.head(SHOWN_SAMPLES).iter_rows(named=True), 1):
            share = "-" if each["share"] is None else percent(each["share"], 1)
            cells = each["rank"], each["batch"], share, describe_loss(each["mean"]), f"{each['count']:,}"
            rows[f"{number}. {name_sample(each)}"] = list(map(str, cells))
        if len(own):
            yield "samples by their share of the step's loss", [Table(rows, caption=_caption(run, own, len(own)))]
            yield from _texts(run, own) if rank is None else ()


def visit_losses(run: Run, loader: Loader, visits: pl.DataFrame) -> dict[tuple[int, int, int, int], float | None]:
    """By the `rank`, `pass_id`, `batch` and `slot` of some deliveries. Of several losses on one batch, the first."""
    batches = losses_of(run, loader).filter(turn=0).join(visits, ["rank", "pass_id", "batch"], "semi")
    own = sample_losses(run, loader, batches).select("rank", "pass_id", "batch", "slot", MEAN)
    return {tuple(place): mean for *place, mean in own.iter_rows()}


def _against_their_time(run: Run, loader: Loader) -> pl.DataFrame:
    """Each sample's worst visit, with its number of `visits` and its mean `excess` over the batches around them."""
    finite = pl.when(pl.col("level").is_finite()).then("level")
    before = finite.shift(1).rolling_median(NEIGHBOURS, min_samples=1)
    after = finite.reverse().shift(1).rolling_median(NEIGHBOURS, min_samples=1).reverse()
    # The higher side, or else the first samples of a falling curve would all stand out.
    usual = pl.max_horizontal(pl.coalesce(before, finite), after).over("rank")
    losses = losses_of(run, loader).filter(turn=0).select(*BATCH, "epoch", "entry", "step", "scored", usual=usual)
    parts = []
    for piece in losses.iter_slices(_BATCHES_AT_ONCE) if len(losses) else [losses]:
        own = sample_losses(run, loader, piece).with_columns(mean=MEAN).drop_nulls("mean")
        # After the weights are lost, every loss is NaN and says nothing of its sample.
        own = own.filter(pl.col("mean").is_finite().any().over("rank", "entry"))
        excess = (pl.col("mean") - pl.col("usual").fill_null(0)).fill_nan(float("inf"))
        parts.append(
            own.select("rank", "pass_id", "batch", "slot", "step", "part", "sample", "mean", "usual", excess=excess)
        )
    # A sample of a stream has no identity but its place.
    identity = pl.when(pl.col("sample") >= 0).then("sample").otherwise(-1 - pl.int_range(pl.len()))
    visits = pl.concat(parts).with_columns(identity=identity)
    totals = visits.group_by("part", "identity").agg(visits=pl.len(), overall=pl.col("excess").mean())
    best = totals.sort("overall", "identity", descending=[True, False]).head(SHOWN_SAMPLES)
    worst = visits.join(best, ["part", "identity"]).sort("overall", "excess", "identity", descending=True)
    return worst.unique(["part", "identity"], keep="first", maintain_order=True).with_columns(among=len(totals))


def worst_sections(run: Run) -> Iterator[Section]:
    found = [(loader, own) for loader in training_loaders(run) if len(own := _against_their_time(run, loader))]
    if not found and run.has_losses:
        raise RanktraceError("the loss of each sample was not seen: it is fused, compiled or of another kind")
    if not found:
        hint = "; a bundle has them only if it was made with --losses" if run.is_redacted else ""
        raise RanktraceError(f"the trace holds no losses{hint}")
    for loader, worst in found:
        rows = {"": ["above usual", "visits", "worst in step", "its loss", "usual then"]}
        for number, each in enumerate(worst.iter_rows(named=True), 1):
            losses = [describe_loss(each[name]) for name in ("overall", "mean", "usual")]
            rows[f"{number}. {name_sample(each)}"] = [losses[0], f"{each['visits']:,}", str(each["step"]), *losses[1:]]
        among = count_of(worst["among"][0], "sample")
        heading = f"{loader.name} loader: the highest losses for their time, among {among}"
        yield heading, [Table(rows, caption=_caption(run, worst, 0))]
        yield from _texts(run, worst)

"""The first samples of a few steps, each with its tokens and its place in the user's files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.loaders.steps import BATCH, WAS_TRAINED, map_batches
from ranktrace_analyzer.derived.losses.batches import IS_LOSS, map_numbers
from ranktrace_analyzer.derived.losses.samples import order_is_assumed, samples_in
from ranktrace_analyzer.derived.origins.rows import name_origins, origins_of
from ranktrace_analyzer.derived.tokens.outlines import PLACE, outlines
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.timeline import Passage, Sample, StepDetail
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.showing.losses import MEAN, by_share, name_sample, with_shares

KEPT_SAMPLES = 8  # of a step
_KEPT_NAMED = 4  # more than those, that a finding names
_USE = (*BATCH, "epoch", "step")
_MOST_PASSAGES = 2  # of a sample: a pair, or an input and a target


def _samples_by_step(run: Run, loader: Loader, batches: pl.DataFrame) -> pl.DataFrame:
    return samples_in(run, loader, batches).join(batches.select(*BATCH, "step").unique(), BATCH)


def _deliveries(run: Run, loader: Loader, steps: list[int], with_losses: bool) -> pl.DataFrame:
    """All of these steps, with each one's `sum`, `mean` and `share`, which are null where they are not shown.

    Those of the batches with the highest losses come first, which is all the order that a fused loss gives.
    """
    is_chosen = pl.col("step").is_in(steps)
    batches = pl.concat(map_batches(run, loader, lambda every: every.filter(is_chosen).filter(WAS_TRAINED)))
    if not with_losses:
        unknown = (pl.lit(None, pl.Float64).alias(name) for name in ("sum", "mean", "share"))
        return _samples_by_step(run, loader, batches).sort(PLACE).with_columns(unknown)
    losses = pl.concat(map_numbers(run, loader, lambda numbers: numbers.filter(is_chosen, IS_LOSS)))
    # A batch may be trained on in later steps too, and only its losses show that.
    batches = pl.concat([losses.select(_USE), batches.join(losses, ["rank", "step"], "anti").select(_USE)])
    share = pl.when(pl.col("share").count() > 0).then(pl.col("share").sum())
    pieces = with_shares(run, loader, losses, losses)
    own = pieces.group_by(*PLACE, "step").agg(pl.col("sum", "count").sum(), share=share)
    own = own.select(*PLACE, "step", "sum", "share", mean=MEAN)
    levels = losses.filter(turn=0).group_by(*BATCH, "step").agg(pl.col("level").nan_max())
    held = _samples_by_step(run, loader, batches).join(own, [*PLACE, "step"], "left")
    held = held.join(levels, [*BATCH, "step"], "left").sort(PLACE)
    return held.sort("level", descending=True, nulls_last=True, maintain_order=True)


def _passages(run: Run, places: pl.DataFrame) -> dict[tuple[int, ...], list[Passage]]:
    found: dict[tuple[int, ...], list[Passage]] = defaultdict(list)
    for place, passage in outlines(run, places):
        found[place].append(passage)
    return found


def _name(loader: Loader, delivery: dict[str, Any]) -> str:
    is_ambiguous = len(loader.first.info.roots) > 1 and delivery["sample"] >= 0
    return name_sample(delivery) + (f" of source {delivery['part'] + 1}" if is_ambiguous else "")


def _naming(loader: Loader, findings: Sequence[Finding]) -> dict[int, list[str]]:
    """The rules that name each index. In a concatenation, an index does not say which sample that is."""
    rules = defaultdict(list)
    for finding in findings if len(loader.first.info.roots) == 1 else ():
        if finding.dataset == loader.name and finding.root is None:
            for sample in finding.samples:
                rules[sample].append(finding.rule)
    return {sample: list(dict.fromkeys(own)) for sample, own in rules.items()}


def _of_loader(
    run: Run, loader: Loader, start: int, steps: list[int], findings: Sequence[Finding], with_losses: bool
) -> Iterator[StepDetail]:
    rules = _naming(loader, findings)
    every = _deliveries(run, loader, steps, with_losses)
    if not len(every):
        return
    every = by_share(every).with_columns(is_named=pl.col("sample").is_in(list(rules)))
    is_first = pl.int_range(pl.len()).over("step") < KEPT_SAMPLES
    kept = every.filter(is_first | (pl.col("is_named") & (pl.col("is_named").cum_sum().over("step") <= _KEPT_NAMED)))
    passages = _passages(run, kept)
    origins = origins_of(run, loader, kept["sample"].filter(kept["sample"] >= 0).unique().sort().to_list())
    sizes = every.group_by("step").agg(pl.struct(BATCH).n_unique().alias("batches"), pl.len())
    is_assumed = with_losses and order_is_assumed(run, kept.drop_nulls("sum"))
    for step, batches, total in sizes.iter_rows():
        samples = [
            Sample(
                _name(loader, each),
                each["rank"],
                each["batch"],
                each["share"],
                each["mean"],
                rules.get(each["sample"], []),
                name_origins(origins.get(each["sample"], ())),
                passages.get(tuple(each[name] for name in PLACE), [])[:_MOST_PASSAGES],
            )
            for each in kept.filter(step=step).iter_rows(named=True)
        ]
        yield StepDetail(start, step, loader.name, batches, total, samples, is_assumed)


def details_of(
    run: Run, start: int, steps: list[int], findings: Sequence[Finding], with_losses: bool
) -> Iterator[StepDetail]:
    """One for each training loader that delivered to each step. `findings` are those of this start."""
    for loader in training_loaders(run) if steps else ():
        yield from _of_loader(run, loader, start, steps, findings, with_losses)

from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.losses.batches import IS_LOSS, backward_passes, map_numbers, without_losses
from ranktrace_analyzer.derived.losses.samples import sample_losses, samples_in, with_lists
from ranktrace_analyzer.derived.losses.totals import loss_totals
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Severity, Verified
from ranktrace_analyzer.findings.wording import agree, count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.losses.naming import doubts_about, name_deliveries, place_of_batch, samples_at
from ranktrace_analyzer.rules.losses.short_inputs import LENGTHEN, silently_unaligned, unaligned_among
from ranktrace_analyzer.rules.rule import rule

_CAUSES: tuple[str, ...] = ("contrastive-targets",)
_NO_TARGETS = ("masked-labels", "empty-pack", "answer-truncated", "mask-misaligned")
_LOOK_AT_MODEL = "if the samples are sound, look at the learning rate, the precision, and any log, root or division"


def _first_faults(faults: pl.DataFrame) -> pl.DataFrame:
    """Each rank's first in the first step that has one. A loss comes before the norm of its gradient."""
    first = faults.filter(pl.col("step") == pl.col("step").min())
    losses = first.filter(IS_LOSS)
    return (losses if len(losses) else first).unique("rank", keep="first", maintain_order=True)


def _culprits(run: Run, loader: Loader, first: pl.DataFrame) -> tuple[pl.DataFrame, str, str]:
    """The deliveries that are to blame, if some are; what is known of the cause; and what to do."""
    held, listed = (
        samples_in(run, loader, first),
        with_lists(run, first, "bad_rows", "bad_field").drop_nulls("bad_rows"),
    )
    places = listed.select("rank", "pass_id", "batch", "bad_rows").explode("bad_rows").drop_nulls().rows()
    own = sample_losses(run, loader, first)
    bad = own.filter(~pl.col("sum").is_finite())
    holding = samples_at(run, loader, places)
    # A NaN that marks a missing target is in other samples too, and their losses are finite.
    if len(bad):
        holding = holding.join(bad, ["rank", "pass_id", "batch", "slot"], "semi")
    if len(holding):
        field = next((f" in field `{name}`" for name in listed["bad_field"] if name), "")
        says = f"{name_deliveries(holding)} {agree(len(holding), 'holds', 'hold')} NaN or infinity{field}"
        return holding, says, "remove or repair such samples before the loader, or fill in their missing values"
    if unaligned := unaligned_among(run, loader, first):
        return *unaligned, LENGTHEN
    if (first["scored"] == 0).any():
        return held.clear(), "its batch has no target, and the mean of nothing is NaN", "give every batch a target"
    if 0 < len(bad) < len(own):
        says = f"it comes from {name_deliveries(bad)} alone"
        return bad, says, f"see them with `ranktrace show --step {first['step'][0]}`; {_LOOK_AT_MODEL}"
    if len(bad) > 1:
        return held.clear(), f"all {len(bad):,} samples there share it, which points away from the data", _LOOK_AT_MODEL
    batch = held.filter(rank=first["rank"][0])
    if not len(batch) or batch["sample"].min() == -1:
        return held.clear(), "no sample can be singled out", _LOOK_AT_MODEL
    says = f"its batch on rank {first['rank'][0]} holds {name_deliveries(batch)}"
    return held if len(held) == 1 else held.clear(), says, _LOOK_AT_MODEL


def _finding(run: Run, loader: Loader, faults: pl.DataFrame) -> Finding:
    first = _first_faults(faults)
    witness = first.row(0, named=True)
    culprits, says, advice = _culprits(run, loader, first)
    is_later = IS_LOSS & (pl.col("step") > witness["step"])
    later = sum(map_numbers(run, loader, lambda numbers: numbers.select(is_later.sum()).item()))
    bad_later, totals = faults.filter(is_later), loss_totals(run, loader)
    recovers = later > 0 and pl.concat(totals.ranges)["last"].max() not in bad_later["step"]
    severity: Severity = "warning" if recovers else "error"
    if witness["kind"] == "scaled-loss" and not len(culprits) and 2 * faults["step"].n_unique() < totals.steps:
        severity = "note"
    notes = doubts_about(run, culprits)
    if len(bad_later):
        count = f"{len(bad_later):,} of {count_of(later, 'later loss')}"
        notes.append(f"{count} {agree(len(bad_later), 'is', 'are')} not finite, on {name_ranks(bad_later['rank'])}")
    elif recovers:
        notes.append("later losses are finite, so the weights survived it")
    what = "the gradient norm" if witness["kind"] == "norm" else "the loss"
    value = "NaN" if first["value"].is_nan()[0] else "infinite"
    causes = _CAUSES if witness["scored"] else (*_CAUSES, *_NO_TARGETS)
    return Finding(
        f"{what} is first {value} in step {witness['step']}, on {name_ranks(first['rank'])}: {says}",
        severity,
        ranks=first["rank"].to_list(),
        dataset=loader.name,
        samples=culprits["sample"],
        where=place_of_batch(run, witness),
        notes=notes,
        help=advice,
        follows=causes,
    )


@rule
def non_finite(run: Run) -> Iterator[Outcome]:
    """A loss or a gradient norm is NaN or infinite.

    ## What it checks

    Every number that `backward` was called on, on every rank, and every gradient norm that the job computed. For the
    first that is not finite, it names the samples whose fields hold NaN or infinity, or whose own loss does. Later
    steps are consequences. It is a warning if the run's last losses are finite again.

    A CTC loss is infinite for a row that has fewer frames than its target needs. Where `zero_infinity` or the job
    hides that, it is a warning if it befalls more than 5% of the rows.

    ## Usual causes

    - A missing value in a table, or a sample that was normalised by a deviation of zero.
    - A batch with no target, whose mean loss is 0 / 0.
    - An utterance that is too short for its transcript after subsampling.
    - Weights that have diverged. Then every sample shares it.

    ## How to fix it

    Repair or remove the samples that it names. If it names none, lower the learning rate, or use bfloat16.

    ## What it leaves alone

    `-inf` in an additive mask, and NaN that marks a missing target, as long as the loss is finite. Gradients that
    overflow under a `GradScaler`; an occasional loss that does is a note. A loss that the job throws away before
    `backward` is not seen, and neither are the lengths that cuDNN's CTC is given.
    """
    faulty = []
    for loader in training_loaders(run):
        faults = loss_totals(run, loader).not_finite
        if len(faults):
            faulty.append((loader, faults))
        elif finding := silently_unaligned(run, loader):
            yield finding
        elif count := loss_totals(run, loader).losses:
            total = max(count, backward_passes(loader))
            yield Verified(f"the loss is finite in {count_of(count, 'backward pass')}", loader.name, count, total)
        else:
            yield without_losses(run, loader)
    if faulty:
        yield _finding(run, *min(faulty, key=lambda entry: entry[1]["step"].to_numpy().min()))

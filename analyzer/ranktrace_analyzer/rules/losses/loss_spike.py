from collections.abc import Iterator
from typing import Any

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.losses.batches import map_numbers, without_losses
from ranktrace_analyzer.derived.losses.samples import sample_losses, samples_in
from ranktrace_analyzer.derived.losses.spikes import NEAREST, with_neighbours
from ranktrace_analyzer.derived.losses.totals import loss_totals
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of, name_numbers
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.losses.naming import doubts_about, name_deliveries, place_of_batch
from ranktrace_analyzer.rules.rule import rule, tells_of_values

MOST_OF_A_JUMP = 0.75  # the samples that make this much of it made it, if they are at most half of their step's
# After a bad step every loss is up, and by chance a few much more. So the other samples must be as low as ever.
TIMES_HIGH = 2  # of the usual level and its noise, for the median of the others
NEARLY_THE_JUMP = 0.95  # if a few make that much of it, the others do not matter
UPSET_STEPS, FAR_LARGER = 10, 10  # an optimizer's momentum carries a bad gradient on for about so many steps
_EXPLAINED_STEPS, _TOLD_STEPS = 20, 4


def _makers(step: pl.DataFrame, samples: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """The samples that made one step's jump, and the words for them."""
    jumped = samples.filter("is_spike").with_columns(excess=pl.col("sum") - pl.col("usual") * pl.col("count"))
    jump = float(jumped["excess"].sum())
    above = jumped.filter(pl.col("excess") > 0).sort("excess", descending=True)
    makers = above.filter(pl.col("excess").cum_sum() - pl.col("excess") < MOST_OF_A_JUMP * jump)
    if len(samples) == 1:
        return samples, f"the step has only {name_deliveries(samples)}"
    others = samples.join(makers, ["rank", "entry", "slot"], "anti").filter(pl.col("count") > 0)
    high = pl.col("usual").abs() + pl.col("noise")
    are_calm = others.select((pl.col("sum") / pl.col("count") - TIMES_HIGH * high).median() <= 0).item()
    stand_out = are_calm or makers["excess"].sum() >= NEARLY_THE_JUMP * jump
    if not len(makers) or 2 * len(makers) > len(samples) or not stand_out:
        return makers.clear(), f"the step's {len(samples):,} samples share that, which points away from the data"
    return makers, f"that is {name_deliveries(makers)}, of {len(samples):,} in the step"


def _explained(run: Run, loader: Loader, step: pl.DataFrame, samples: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    jumped = step.filter("is_spike")
    if len(samples.filter("is_spike").unique(["rank", "entry"])) == len(jumped):
        return _makers(step, samples)
    held = samples_in(run, loader, jumped)
    if len(jumped) > 1 and 2 * len(jumped) > len(step):
        return held.clear(), f"{len(jumped):,} of its {len(step):,} batches share that, which points away from the data"
    if len(held) == 1:
        return held, f"its batch holds only {name_deliveries(held)}"
    return held.clear(), f"the loss of each sample was not seen; the batch holds {name_deliveries(held)}"


def _upset_by(spike: dict[str, Any], spikes: pl.DataFrame) -> int | None:
    is_just_before = pl.col("step").is_between(spike["step"] - UPSET_STEPS, spike["step"], "left")
    is_far_larger = pl.col("level") - pl.col("usual") >= FAR_LARGER * (spike["level"] - spike["usual"])
    return next(iter(spikes.filter(is_just_before, is_far_larger)["step"]), None)


def _finding(run: Run, loader: Loader, spikes: pl.DataFrame) -> Finding:
    spikes = spikes.sort(pl.col("level") - pl.col("usual"), descending=True, maintain_order=True)
    worst = spikes.unique("step", keep="first", maintain_order=True)
    is_explained = pl.col("step").is_in(worst["step"].head(_EXPLAINED_STEPS).implode())
    steps = pl.concat(map_numbers(run, loader, lambda numbers: with_neighbours(numbers).filter(is_explained)))
    samples = sample_losses(run, loader, steps)
    lines, named = [], []
    for spike in worst.head(_EXPLAINED_STEPS).iter_rows(named=True):
        own = {"step": spike["step"], "turn": spike["turn"]}
        makers, says = _explained(run, loader, steps.filter(**own), samples.filter(**own))
        if (cause := _upset_by(spike, worst)) is not None:
            makers, says = makers.clear(), f"the far larger jump in step {cause} may have upset the model"
        named.append(makers.select("rank", "pass_id", "batch", "sample"))
        jump = f"from {spike['usual']:.3g} to {spike['level']:.3g}"
        lines.append(f"in step {spike['step']}, rank {spike['rank']}'s loss jumps {jump}; {says}")
    notes = lines[1:_TOLD_STEPS]
    if len(worst) > _TOLD_STEPS:
        notes.append(f"it also jumps in {name_numbers('step', worst['step'][_TOLD_STEPS:])}")
    return Finding(
        lines[0],
        "note",
        ranks=spikes["rank"].unique().to_list(),
        dataset=loader.name,
        samples=pl.concat(named)["sample"],
        where=place_of_batch(run, worst.row(0, named=True)),
        notes=[*notes, *doubts_about(run, pl.concat(named))],
        help=f"`ranktrace show --step {worst['step'][0]}` ranks that step's samples by their loss, with their text",
    )


@tells_of_values
@rule
def loss_spike(run: Run) -> Iterator[Outcome]:
    """The loss of a step jumps against its neighbours'. This is always a note.

    ## What it checks

    On each rank, each micro-batch's mean loss against the median of the 8 before it. A spike is above that by a
    quarter, by four times a large change among the 32 before it, and by a twentieth of the run's first losses. It names
    the samples that made three quarters of the jump, or says that the step's samples share it. No sample is blamed for
    a jump in the ten steps after one that was ten times as large.

    ## Usual causes

    - One sample is garbage, is in another language, or has a wrong label.
    - If all samples share it: the learning rate, the optimizer's state, or the step before.

    ## How to fix it

    Read the samples with `ranktrace show --step N`. `ranktrace show --worst` finds those that are too few to move a
    step's loss.

    ## What it leaves alone

    The first 8 batches; a loss that is always noisy; a loss that rises and stays up, as at a change of source.
    """
    for loader in training_loaders(run):
        totals = loss_totals(run, loader)
        if not totals.losses:
            yield without_losses(run, loader)
        elif len(totals.spikes):
            yield _finding(run, loader, totals.spikes)
            yield Inapplicable("a spike is a note, and neither a fault nor a pass", loader.name)
        elif judged := totals.judged:
            statement = f"the loss does not jump in {count_of(judged, 'batch')}, after the first {NEAREST}"
            yield Verified(statement, loader.name, judged, totals.losses)
        else:
            yield Inapplicable(f"the {loader.name} loader has too few finite losses to show a jump", loader.name)

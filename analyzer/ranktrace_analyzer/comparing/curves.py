"""Where two runs' loss curves part."""

import polars as pl

from ranktrace_analyzer.comparing.profile import Profile
from ranktrace_analyzer.derived.loaders.epochs import training_loaders
from ranktrace_analyzer.derived.losses.batches import losses_of
from ranktrace_analyzer.findings.differences import Compared, Parting
from ranktrace_analyzer.findings.wording import count_of

ROUNDING = 0.01  # other kernels, another order of summing and bfloat16 move a loss by less
_DATA = ("structure", "steps", "samples", "repeats", "tokens", "masks", "content")


def _losses(own: Profile) -> pl.DataFrame:
    losses = pl.concat(losses_of(own.run, loader) for loader in training_loaders(own.run))
    losses = losses.with_columns(pl.col("step") + own.shifted)
    # The last step of a run that was stopped may be half there.
    last = losses.group_by("rank").agg(pl.col("step").max())["step"].min()
    return losses.filter(pl.col("step") < last) if own.stopped and last is not None else losses


def _curve(losses: pl.DataFrame, by_position: bool) -> pl.DataFrame:
    """The mean over a step's positions is the same however they are dealt out to ranks and micro-batches."""
    if by_position:
        mean = (pl.col("level") * pl.col("scored")).filter(pl.col("scored") > 0).sum() / pl.col("scored").sum()
    else:
        mean = pl.col("value").sum() / pl.col("rank").n_unique()
    return losses.group_by("step").agg(loss=mean)


def _blame(found: Compared, step: int, compared_contents: bool) -> tuple[int | None, str]:
    parted = [each for each in found.differences if each.aspect in _DATA and (each.dataset or "").startswith("train")]
    first = min((each.step for each in parted if each.step is not None), default=None)
    if first is not None and first <= step:
        return first, f"the training data had parted {'in that step' if first == step else f'before, in step {first}'}"
    if any(each.step is None for each in parted):
        return None, "the training data differ too"
    if not compared_contents:
        return first, "no difference in the training data was seen before that, but their content was not compared"
    return first, "the training data had not parted by then, so look at the weights, the optimizer or the randomness"


def compare_curves(both: list[Profile], compared_contents: bool, found: Compared) -> None:
    has_losses = [each.run.has_losses and bool(training_loaders(each.run)) for each in both]
    if not all(has_losses) or any(each.run.missing_ranks for each in both):
        if any(has_losses):
            found.not_compared.append("losses: one trace lacks them; a bundle has them if it was made with --losses")
        return
    losses = [_losses(each) for each in both]
    by_position = not any(each["scored"].has_nulls() for each in losses)
    joined = _curve(losses[0], by_position).join(_curve(losses[1], by_position), "step", suffix="_b").sort("step")
    a, b = pl.col("loss"), pl.col("loss_b")
    is_near = a.is_finite() & b.is_finite() & ((a - b).abs() <= ROUNDING * pl.max_horizontal(a.abs(), b.abs()))
    apart = joined.filter(~is_near, a != b)  # to polars, NaN equals NaN
    if len(apart):
        step, first, second = apart.row(0)
        data_step, blame = _blame(found, step, compared_contents)
        message = f"the curves part in step {step}, at {first:.4g} in A and {second:.4g} in B; {blame}"
        found.losses = Parting(step, data_step, message)
    elif len(joined):
        found.same.append(f"the losses agree within {ROUNDING:.0%} in {count_of(len(joined), 'step')}")

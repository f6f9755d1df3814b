from collections.abc import Iterator

from ranktrace.format.events import MetricComputed
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epoch_of_pass, events_of, used_loaders
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import agree, count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import judges_evaluation, rule

_RESET = "call `reset()` after each `compute()`"
_SEPARATE = f"give training and evaluation a metric object each, and {_RESET}"


def _is_stale(earlier: Epoch, scored: Epoch, rank: int) -> bool:
    """Whether the same model, with older weights, made those predictions for training or for this loader."""
    one, other = earlier.passes[rank], scored.passes[rank]
    is_related = earlier.loader is scored.loader or earlier.phase == "train"
    return is_related and one.first_step < other.first_step and bool(one.models & other.models)


def _stale_epochs(run: Run, event: MetricComputed) -> list[Epoch]:
    epochs = epoch_of_pass(run)
    held = (epochs.get((event.rank, pass_id)) for pass_id in event.earlier)
    return [each for each in held if each and _is_stale(each, epochs[event.rank, event.pass_id], event.rank)]


def _finding(run: Run, loader: Loader, stale: list[MetricComputed]) -> Finding:
    first = stale[0]
    scored, held = epoch_of_pass(run)[first.rank, first.pass_id], _stale_epochs(run, first)[-1]
    kinds = sorted({f"`{each.kind}`" for each in stale})
    passes = {epoch_of_pass(run)[each.rank, each.pass_id] for each in stale}
    return Finding(
        f"{join_words(kinds)} {agree(len(kinds), 'is', 'are')} not reset: the figure for {scored.label} also counts "
        f"{held.label} of the {held.loader.name} loader, which older weights predicted",
        "warning",
        ranks=[each.rank for each in stale],
        dataset=loader.name,
        where=f"{first.site}, {loader.name} loader, {scored.label}",
        notes=[f"this affects {len(passes):,} of {count_of(len(loader.epochs), 'pass')}"],
        help=_SEPARATE if held.phase == "train" else _RESET,
    )


def _judge(run: Run, loader: Loader, computed: list[MetricComputed]) -> Outcome:
    if stale := [each for each in computed if _stale_epochs(run, each)]:
        return _finding(run, loader, stale)
    if any(each.earlier for each in computed):
        return Skipped(f"a metric pools the {loader.name} loader with other passes, which may be meant", loader.name)
    statement = f"{count_of(len(computed), 'figure')} of torchmetrics counted no earlier pass"
    return Verified(statement, loader.name, len(computed), len(computed))


@judges_evaluation
@rule
def stale_metric(run: Run) -> Iterator[Outcome]:
    """A metric is not reset, so its figure also counts what older weights predicted.

    ## What it checks

    Each torchmetrics metric that is computed after evaluation batches must hold nothing from an earlier pass of that
    loader, or from training, if the model has been trained since.

    ## Usual causes

    - `compute()` is called after each epoch, and `reset()` never is. Lightning resets only a metric that is itself
      given to `self.log`.
    - Training and validation update one metric object.

    ## How to fix it

    Call `reset()` after `compute()`, and keep one metric object for each loader.

    ## What it leaves alone

    Running figures of training; pooling over folds, models, evaluation sets or test-time augmentations; a best value
    that is updated once a pass; wrappers such as `Running`, and metrics with a `reset` of their own. A meter that the
    job keeps in plain numbers is not seen.
    """
    for loader in used_loaders(run):
        if loader.phase == "evaluate" and (computed := events_of(run, loader, MetricComputed)):
            yield _judge(run, loader, computed)

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from ranktrace.format.events import Gradients, Model, Scoring
from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.loaders.steps import updates
from ranktrace_analyzer.derived.losses.batches import without_losses
from ranktrace_analyzer.derived.losses.totals import loss_totals
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables
from ranktrace_analyzer.rules.rule import rule

ROUNDING = 0.02  # of a weight in bfloat16
UNEQUAL = 4  # times; one token's weight against another's in the same step, in most steps


class _Step(NamedTuple):
    """One optimizer step of the ranks that average their gradients."""

    number: int
    ranks: tuple[int, ...]
    scorings: list[Scoring]

    @property
    def micro_batches(self) -> float:
        return len(self.scorings) / len(self.ranks)

    @property
    def weight(self) -> float:
        """1 for a mean over all that the step scored."""
        return sum(each.weight or 0 for each in self.scorings) / len(self.ranks)

    @property
    def token_weights(self) -> list[float]:
        return [each.weight / each.scored for each in self.scorings if each.weight and each.scored]


def _is_near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=ROUNDING)


def _backwards_by_step(run: Tables) -> pl.DataFrame:
    return updates(run, "backward").group_by("rank", "step").len()


def _backward_counts(run: Run, steps: list[int]) -> dict[tuple[int, int], int]:
    counts = run.summarise(lambda share: _backwards_by_step(share).filter(pl.col("step").is_in(steps)), "updates")
    return {(rank, step): count for rank, step, count in pl.concat(counts).iter_rows()}


@derived
def _accumulates(run: Run) -> bool:
    """Whether some step has several backward passes."""
    return any(run.summarise(lambda share: (_backwards_by_step(share)["len"] > 1).any(), "updates"))


def _whole_steps(run: Run, loader: Loader) -> dict[tuple[int, int], list[Scoring]]:
    """By rank and step, where each backward pass had one term with a known weight, and nothing rescaled the sum."""
    found: dict[tuple[int, int], list[Scoring]] = defaultdict(list)
    for each in consumer_of(run, loader).scorings:
        found[each.rank, each.step].append(each)
    untouched = {(each.rank, each.step) for each in run.all(Gradients) if each.untouched}
    counts = _backward_counts(run, list({step for _, step in found})) if found else {}
    whole = {}
    for key, own in found.items():
        # A `GradScaler` skips a step, and its gradients are thrown away.
        begins = max((at for at, each in enumerate(own) if each.is_first), default=None)
        is_each_once = len(own) == counts.get(key) == len({(each.pass_id, each.batch) for each in own})
        if key in untouched and begins is not None and is_each_once and all(each.weight is not None for each in own):
            whole[key] = own[begins:]
    return whole


def _steps(run: Run, loader: Loader) -> list[_Step]:
    whole, steps = _whole_steps(run, loader), {}
    replicas = {model.rank: tuple(model.replicas) for model in run.all(Model) if model.replicas}
    for rank, step in whole:
        ranks = replicas.get(rank, (rank,))
        if (ranks[0], step) not in steps and all((each, step) in whole for each in ranks):
            steps[ranks[0], step] = _Step(step, ranks, [each for own in ranks for each in whole[own, step]])
    return list(steps.values())


def _fault(steps: list[_Step]) -> tuple[str, str] | None:
    """What is wrong in every step, and the help for it."""
    count, ranks = max(step.micro_batches for step in steps), len(steps[0].ranks)
    full = [step for step in steps if step.micro_batches == count]
    scorings = [each for step in full for each in step.scorings]

    def weighs(wanted: float) -> bool:
        # One term of several may have any weight. A squared error is often halved, and a GAN's critic sums two.
        is_by_design = not all(each.is_sole and (each.by_class or wanted not in (0.5, 2)) for each in scorings)
        return not is_by_design and wanted != 1 and all(_is_near(step.weight, wanted) for step in full)

    if weighs(count):
        says = f"{count:g} times too much: its {count:g} micro-batches' means are summed, and never divided"
        return says, "divide each loss by the number of micro-batches, or sum it and divide by the step's token count"
    if weighs(1 / count):
        says = f"{count:g} times too little: it is divided by its {count:g} micro-batches twice"
        return says, "divide once; a library that accumulates for you has done so already"
    if weighs(ranks):
        says = f"{ranks} times too much, which is its number of ranks"
        return says, "multiply by the number of ranks only a loss that was divided by all ranks' token count"
    if weighs(1 / ranks):
        says = f"{ranks} times too little, which is its number of ranks"
        return says, "DDP averages the ranks' gradients, so do not divide by the ranks or by their total count as well"
    return None


def _is_summed(steps: list[_Step]) -> bool:
    """A sum over batches of one sample each has the weight of its micro-batches too."""
    return all(_is_near(weight, 1) for step in steps for weight in step.token_weights) and any(
        each.scored > 1 for step in steps for each in step.scorings
    )


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    name, steps = loader.name, _steps(run, loader)
    if not loss_totals(run, loader).losses:
        yield without_losses(run, loader)
        return
    if not steps:
        if loader.first.synced or _accumulates(run):
            yield Skipped(f"the weight of the {name} loader's loss was not seen, or its gradients are rescaled", name)
        else:
            yield Inapplicable(f"the {name} loader's steps have one backward pass, and no DDP averages them", name)
        return
    where, ranks = f"{loader.site}, {name} loader, step {steps[0].number}", list(steps[0].ranks)
    numbers, total = {step.number for step in steps}, loss_totals(run, loader).steps
    watched = f"the {count_of(len(numbers), 'step')} whose weights were watched"
    if not _is_summed(steps) and (fault := _fault(steps)):
        notes = [f"this is so in {watched}; Adam hides it, but clipping, SGD and the logged loss do not"]
        yield Finding(
            f"each step's loss weighs {fault[0]}", "warning", ranks, name, where=where, notes=notes, help=fault[1]
        )
        return
    count = max(step.micro_batches for step in steps)
    if not all(_is_near(step.weight, 1) for step in steps if step.micro_batches == count):
        yield Inapplicable(f"the {name} loader's loss is a sum, or has a weight of its own", name)
        return
    yield Verified(f"the weights of a step's loss add up to 1, in {watched}", name, len(numbers), total, "sampled")
    ratio = statistics.median(max(own) / min(own) for step in steps for own in [step.token_weights or [1.0]])
    if ratio >= UNEQUAL:
        yield Finding(
            f"in a usual step, a token of one micro-batch weighs {ratio:.0f} times as much as one of another",
            "note",
            ranks,
            name,
            where=where,
            help="to weigh all tokens alike, sum each loss and divide by the token count of the whole step",
        )


@rule
def loss_scale(run: Run) -> Iterator[Outcome]:
    """A step's loss weighs too much or too little, by exactly its number of micro-batches or of ranks.

    ## What it checks

    On the first 8 steps and every 128th, the gradient that reaches the loss gives each scored position's weight.
    Summed over a step's micro-batches and averaged over DDP's ranks, the weights of a mean come to 1. Tokens that weigh
    four times as much in one micro-batch as in another are a note.

    ## Usual causes

    - A model accepts Trainer's `num_items_in_batch` and averages over its own micro-batch all the same.
    - The loss is divided by the accumulation count, and then the library divides it again.
    - The loss is divided by the token count of all ranks, and DDP then averages the ranks.

    ## How to fix it

    Sum each micro-batch's loss, divide by the tokens of the whole step on all ranks, and multiply by the ranks.

    ## What it leaves alone

    A `GradScaler`; a summed loss; a term beside others; a distance that is halved or doubled. Where the job or a
    library changes the gradients after `backward`, or shards them as FSDP and DeepSpeed do, the rule is skipped.
    """
    for loader in training_loaders(run):
        yield from _judge(run, loader)

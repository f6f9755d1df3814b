from collections.abc import Iterator

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.losses.batches import without_losses
from ranktrace_analyzer.derived.losses.totals import loss_totals
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.derived.tokens.conventions import UNKNOWN_LABELLING, labellings
from ranktrace_analyzer.derived.tokens.selectors import Selector, disobeyed, selectors
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.losses.naming import place_of_batch, samples_at
from ranktrace_analyzer.rules.rule import rule


def _finding(run: Run, loader: Loader, selector: Selector) -> Finding:
    faulty = {batch: overlap for batch, overlap in selector.overlaps.items() if overlap.outside}
    samples = samples_at(run, loader, ((*batch, row) for batch, overlap in faulty.items() for row in overlap.rows))
    scored = {(each.rank, each.pass_id, each.batch): each.scored for each in consumer_of(run, loader).scorings}
    total, watched = sum(scored[batch] for batch in selector.overlaps), count_of(len(selector.overlaps), "batch")
    return Finding(
        f"the loss scores positions that `{selector.path}` leaves out",
        "warning",
        ranks=[rank for rank, _, _ in faulty],
        dataset=loader.name,
        samples=samples["sample"],
        count=-1 if (samples["sample"] >= 0).all() else len(samples),
        where=place_of_batch(run, dict(zip(("rank", "pass_id", "batch"), min(faulty)))),
        notes=[f"they are {selector.outside:,} of the {total:,} that it scores in the {watched} that were watched"],
        help=f"multiply the unreduced loss by `{selector.path}`, or give the loss targets that are -100 outside it",
    )


def _judge(run: Run, loader: Loader) -> Outcome:
    name, known = loader.name, selectors(run, loader)
    if not known:
        return Inapplicable(f"the {name} loader delivers no labels or loss mask for tokens", name)
    if ignored := next((each for each in disobeyed(run, loader) if not each.is_guessed), None):
        return _finding(run, loader, ignored)
    if not loss_totals(run, loader).losses:
        return without_losses(run, loader)
    if labellings(run).get(loader, UNKNOWN_LABELLING).convention == "unknown":
        return Skipped(f"the {name} loader has labels that do not line up with its tokens", name)
    if not all(each.overlaps for each in known):
        return Skipped(f"the positions that the {name} loader's loss scores were not seen, as with a fused loss", name)
    for each in known:
        if each.outside:
            remedy = f"if it should, name it: `--field loss_mask={each.path}`"
            return Skipped(f"the {name} loader's `{each.path}` does not mask the loss", name, remedy)
        if any(overlap.offset for overlap in each.overlaps.values()):
            return Skipped(f"the {name} loader's `{each.path}` fits the loss only one position on or back", name)
    watched, paths = min(len(each.overlaps) for each in known), join_words([f"`{each.path}`" for each in known])
    statement = f"the loss scores nothing outside {paths}, in the {count_of(watched, 'batch')} watched"
    return Verified(statement, name, watched, loader.batches, "observed" if watched == loader.batches else "sampled")


@rule
def mask_ignored(run: Run) -> Iterator[Outcome]:
    """The loss scores positions that the batch's labels or loss mask leave out.

    ## What it checks

    On the first 8 steps and every 128th, it reads the loss's targets from its graph, and the weight of each from the
    gradient that reaches it. So it sees through flattening, boolean indexing, chunks, and a mask that is applied to an
    unreduced loss. No position with a weight may lie outside the batch's labels or loss mask.

    ## Usual causes

    - The loss takes its targets from the input ids, and not from the labels.
    - The batch has two masks, and the loss applies one.
    - A library's option to train only on replies is off, though the collator marks them.

    ## How to fix it

    Multiply the unreduced loss by the mask, or set the labels to -100 where the mask is 0.

    ## What it leaves alone

    A loss that scores only some of the selected positions, as in denoising; auxiliary losses on every position, beside
    one that obeys. A fused or compiled loss cannot be seen, and the rule is skipped.
    """
    return (_judge(run, loader) for loader in training_loaders(run))

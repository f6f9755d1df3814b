from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.strips import decoder
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import (
    Offenders,
    how_many,
    no_tokens,
    of_loader,
    once_for_all_loaders,
    skipped,
)


def _shifts(scan: Scan) -> set[int]:
    """By how many positions each loss that was seen has its targets ahead of the model's input."""
    consumer, labelling = scan.consumer, scan.labelling
    if labelling.only_mask or labelling.convention == "no labels":
        # A loss on the tokens themselves may be an autoencoder's, so it can only confirm.
        return {
            1 for loss in consumer.token_losses if loss["relation"] == "shifted" and "shifted" not in consumer.inputs
        }
    before = labelling.convention == "pre-shifted"
    found = {before + (loss["relation"] == "shifted") for loss in consumer.losses}
    if not found and consumer.causal and consumer.given_labels:  # a fused loss cannot be watched
        return {before + (not labelling.shift_labels)}
    if "shifted" in consumer.inputs:
        return set()
    # Unshifted labels are right for a model that was given other tokens, such as masked ones.
    return found if consumer.inputs or consumer.causal else found - {0}


def _finding(run: Run, scan: Scan, twice: bool) -> Finding:
    offenders = Offenders(run, scan, scan.rows.select(*KEY, "length", "targets").filter(pl.col("targets") > 1))
    offenders = offenders or Offenders(run, scan, scan.rows)
    rows = offenders.witness_rows
    first = max(int(rows.spans[0]) - 1, 0) if len(rows.spans) else 0
    texts = decoder(run, rows.vocabulary)(rows.landmarks.tokens[first : first + 7].tolist())
    shown = max(len(texts) - 2, 0)
    table = Table(
        {"input": texts[:shown], "should predict": texts[1 : shown + 1], "trained on": texts[2 * twice :][:shown]}
    )
    model = next((str(model["kind"]) for model in scan.consumer.models), "the step")
    if twice:
        message = f"labels are shifted twice, in the batch and again by {model}: it learns the token after the next"
        advice = "give the model labels that equal the input ids, and leave the shift to it"
    else:
        message = f"labels are never shifted, in the batch or before the loss: {model} learns to copy its input"
        advice = "shift once: compare logits[:, :-1] with labels[:, 1:], or shift the labels in the collator"
    severity = "error" if scan.consumer.causal else "warning"
    return offenders.finding(message, *[table] * bool(shown), severity=severity, help=advice)


@rule
@once_for_all_loaders
def label_shift(run: Run) -> Iterator[Outcome]:
    """Labels are shifted twice on their way to the loss, or never.

    ## What it checks

    The batch shows whether each label is its own token or the next one. The target that the loss was given, or the
    class of the model, shows whether they are shifted after that. There must be exactly one shift.

    ## Usual causes

    - A collator written for nanoGPT or Megatron shifts labels, and a transformers model shifts them again.
    - A custom loss replaces the model's own and leaves out the shift.
    - `shift_labels` is filled with labels that are not shifted.

    ## How to fix it

    Shift in one place. A transformers causal model wants `labels` equal to `input_ids`.

    ## What it leaves alone

    `(x, y)` windows and pre-shifted labels whose loss does not shift; `shift_labels`; extra losses on later tokens
    beside one on the next. If the loss cannot be seen and the model is not a known one, the rule is skipped.
    """
    yield from no_tokens(run)
    for scan in scans(run):
        if not scan.labelling.causal and scan.labelling.convention != "no labels":
            yield skipped(scan, "has labels that are not those of next-token prediction")
        elif not (shifts := _shifts(scan)) or not scan.sums["targets"] and 1 not in shifts:
            yield skipped(scan, "was not seen to reach `cross_entropy`, `nll_loss` or a transformers model with labels")
        elif 1 in shifts:
            where = "in the batch" if scan.labelling.convention == "pre-shifted" else "after the batch is made"
            yield Verified(f"the labels of {how_many(run, scan)} are shifted once, {where}{of_loader(run, scan)}")
        else:
            yield _finding(run, scan, 2 in shifts)

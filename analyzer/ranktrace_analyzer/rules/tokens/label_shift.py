from collections.abc import Iterator
from typing import Any

import polars as pl

from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.tokens.consumers import Loss
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.strips import decoder
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    once_for_all_loaders,
    skipped,
    without_labels,
)


def _seen_shifts(scan: Scan) -> dict[int, list[Loss]]:
    """The losses that were seen, by how many positions each has its targets ahead of the model's input."""
    consumer, labelling = scan.consumer, scan.labelling
    if "shifted" in consumer.inputs:
        return {}
    found: dict[int, list[Loss]] = {}
    if labelling.only_mask or labelling.convention == "no labels":
        # A loss on the tokens as they are may be an autoencoder's.
        for loss in filter(lambda loss: loss.shifted, consumer.token_losses):
            found.setdefault(loss.shifted, []).append(loss)
        return found
    for loss in consumer.losses:
        found.setdefault(int(labelling.convention == "pre-shifted") + loss.shifted, []).append(loss)
    # Unshifted labels are right for a model that was given other tokens, such as masked ones.
    if not consumer.inputs and not consumer.causal:
        found.pop(0, None)
    return found


def _presumed_shift(scan: Scan) -> int | None:
    """A fused loss cannot be watched, but a transformers language model shifts the `labels` that it is given."""
    consumer, labelling = scan.consumer, scan.labelling
    if consumer.losses or not (consumer.causal and consumer.given_labels) or labelling.only_mask:
        return None
    return int(labelling.convention == "pre-shifted") + int(not labelling.shift_labels)


def _finding(run: Run, scan: Scan, twice: bool) -> Finding:
    faulty = FaultyRows(run, scan, scan.kept.where(pl.col("targets") > 1))
    faulty = faulty or FaultyRows(run, scan, scan.kept)
    rows = faulty.witness_rows
    first = max(int(rows.spans[0]) - 1, 0) if len(rows.spans) else 0
    texts = decoder(run, rows.vocabulary)(rows.landmarks.tokens[first : first + 7].tolist())
    shown = max(len(texts) - 2, 0)
    table = Table(
        {
            "input": texts[:shown],
            "should predict": texts[1 : shown + 1],
            "trained on": texts[2 if twice else 0 :][:shown],
        }
    )
    model = next((model.kind for model in scan.consumer.models), "the step")
    if twice:
        where = f", in the batch and again by {model}" if scan.labelling.convention == "pre-shifted" else ""
        message = f"labels are shifted twice{where}: {'it' if where else model} learns the token after the next"
        advice = "give the model labels that equal the input ids, and leave the shift to it"
    else:
        message = f"labels are never shifted, in the batch or before the loss: {model} learns to copy its input"
        advice = "shift once: compare logits[:, :-1] with labels[:, 1:], or shift the labels in the collator"
    severity = "error" if scan.consumer.causal else "warning"
    evidence = [table] if shown else []
    return faulty.finding(message, *evidence, severity=severity, help=advice, kind="twice" if twice else "never")


def _judge_decoder(run: Run, scan: Scan) -> Outcome:
    """A decoder's inputs are its labels, one position late or not. That is one shift, or none."""
    inputs, losses = scan.consumer.decoder_inputs, scan.consumer.losses
    if len(inputs) != 1 or not losses:
        return skipped(scan, "has labels that were not seen to reach both a decoder's embedding and `cross_entropy`")
    shifts = {loss.batch: ("behind" in inputs) + loss.shifted for loss in reversed(losses)}
    if 1 in shifts.values():
        statement = (
            f"the decoder predicts its next token in the {count_of(len(shifts), 'batch')} whose loss was watched"
        )
        basis: Any = "observed" if len(shifts) == scan.loader.batches else "sampled"
        return Verified(statement, scan.loader.name, len(shifts), scan.loader.batches, basis)
    faulty = FaultyRows(run, scan, scan.kept.where(side=DECODER))
    if 2 in shifts.values():
        message = "labels are shifted twice, for the decoder's inputs and again in the loss: it skips a token"
        advice = "the decoder's inputs are already shifted: compare its logits with the labels as they are"
    else:
        message = "the decoder is given the very labels that it is to predict: it learns to copy its input"
        advice = "give the decoder a start token and the labels without their last, or leave its inputs to the model"
    return faulty.finding(message, help=advice, kind="decoder")


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    if scan.labelling.convention == "seq2seq":
        yield _judge_decoder(run, scan)
        return
    if not scan.labelling.causal and scan.labelling.convention != "no labels":
        yield inapplicable(scan, "has labels that are not those of next-token prediction")
        return
    shifts, presumed = _seen_shifts(scan), _presumed_shift(scan)
    if 1 in shifts:
        where = "in the batch" if scan.labelling.convention == "pre-shifted" else "after the batch is made"
        watched, batches = len({loss.batch for loss in shifts[1]}), scan.loader.batches
        statement = f"labels are shifted once, {where}, in the {count_of(watched, 'batch')} whose loss was watched"
        yield Verified(statement, scan.loader.name, watched, batches, "observed" if watched == batches else "sampled")
    elif (scan.counts.targets or not scan.counts.labelled_rows) and (shifts or presumed in (0, 2)):
        yield _finding(run, scan, twice=any(shifts) or presumed == 2)
    elif scan.labelling.convention == "no labels":
        yield without_labels(scan)
    else:
        yield skipped(scan, "has labels that were not seen to reach `cross_entropy` or `nll_loss`")


@rule
def label_shift(run: Run) -> Iterator[Outcome]:
    """Labels are shifted twice on their way to the loss, or never.

    ## What it checks

    The batch shows whether each label is its own token or the next one. The target that the loss was given shows
    whether they are shifted after that. There must be exactly one shift. The loss is watched on the first 8 batches of
    a pass, and on every 128th. In an encoder-decoder, decoder inputs that lag behind the labels are the one shift.

    ## Usual causes

    - A collator written for nanoGPT or Megatron shifts labels, and a transformers model shifts them again.
    - A custom loss replaces the model's own and leaves out the shift.
    - An encoder-decoder is given the loss function of a causal model.
    - `shift_labels` is filled with labels that are not shifted.

    ## How to fix it

    Shift in one place. A transformers causal model wants `labels` equal to `input_ids`.

    ## What it leaves alone

    `(x, y)` windows and pre-shifted labels whose loss does not shift; `shift_labels`; extra losses on later tokens
    beside one on the next. Where the loss cannot be seen, the model's class may show a fault, but never a pass.
    """
    return once_for_all_loaders(judge_scans(run, _judge))

from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.selectors import scores_padding
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_rows, detector
from ranktrace_analyzer.derived.tokens.vocabulary import STOP
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.wording import agree, count_of, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    once_for_all_loaders,
    skipped,
    verified,
    without_labels,
)

PADDING_TRAINED = Sign()
SHORTEST_PADDING = 4  # pad or stop tokens at the end of a row with no mask; a sample may end in a few of its own


@detector
def _trained_padding(block: Block) -> Found:
    rows, vocabulary = block.rows, block.rows.vocabulary
    # A decoder's labels have no mask, and a pad token that stops nothing has no other reason to be among them.
    shortest = np.where(rows.decoder & (vocabulary.pad not in vocabulary.stops), 1, SHORTEST_PADDING)
    tails = np.flatnonzero(rows.unmasked & (rows.column("constant_tail") >= shortest))
    last = rows.offsets[1:][tails] - 1
    # With no pad token, or in spite of one, jobs pad with the stop token.
    is_filler = rows.landmarks.are(last, STOP) & (rows.column("constant_tail")[tails] >= SHORTEST_PADDING)
    is_filler |= rows.landmarks.at(last) == vocabulary.pad
    is_trained = rows.column("padding_labels") > 0
    is_trained[tails] |= is_filler & rows.is_trained(last)
    yield at_rows(PADDING_TRAINED, rows, rows.labelled & is_trained)


def _reaches_loss(run: Run, scan: Scan) -> bool:
    """Whether labels on padding count, or may yet be masked in the step."""
    if scores_padding(run, scan.loader):
        return True
    if scan.labelling.only_mask:
        return bool(scan.consumer.token_losses)
    return scan.consumer.takes_labels_as_given


def _finding(scan: Scan, faulty: FaultyRows) -> Finding:
    count, rows = scan.counts.padding_labels, faulty.witness_rows
    own = int(rows.column("padding_labels")[0] or rows.column("constant_tail")[0])
    share = f"{count:,} padding positions are {percent(count, count + scan.counts.targets)} of all targets"
    if scan.trains_only_padding:
        kind, advice = "inverted", "nothing else is trained: see whether the attention mask is read the wrong way round"
    elif scan.slips_into_padding:
        kind, advice = "side", "pad the labels and their mask on the same side as the inputs"
    elif count:
        kind = "masked"
        advice = "set labels to -100 wherever the attention mask is 0, or have the loss ignore the padding's label"
    else:
        kind, advice = "unmasked", "pad the labels with -100, and not with the token that pads the inputs"
    return faulty.finding(
        f"{faulty.subject('is', 'are')} trained on {agree(faulty.count, 'its', 'their')} padding",
        faulty.excerpt(
            f"{count_of(own, 'padding position')} of this row {agree(own, 'is', 'are')} trained too",
            place=lambda rows: (int(rows.end[0]),) * 2,
        ),
        severity="warning" if scan.labelling.only_mask or not count else "error",
        notes=[share] if count > 1 else [],
        help=advice,
        kind=kind,
    )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    counts, faulty = scan.counts, FaultyRows(run, scan, scan.showing(PADDING_TRAINED))
    # Where pad is EOS and the mask goes by value, a row's own stop token is the first of its padding.
    pad_stops = scan.vocabulary.size is None or scan.vocabulary.pad in (None, *scan.vocabulary.stops)
    is_one_of_many = counts.most_padding > 1 or (pad_stops and not counts.closed)
    as_stop = counts.most_padding_labels == 1 and is_one_of_many and scan.labelling.causal
    # A translation that is as wide as its source has padding of its own, in other places.
    is_misfit = bool(faulty) and scan.labelling.convention == "unknown" and counts.padding_labels < counts.padding
    if scan.labelling.convention == "no labels" or is_misfit:
        yield without_labels(scan)
    elif faulty and not as_stop and not _reaches_loss(run, scan):
        yield skipped(scan, "has labels on padding, but the step may mask them: no loss was seen to score them")
    elif faulty and not as_stop:
        yield _finding(scan, faulty)
    elif counts.known_padding:
        how = "trained only as a stop token" if faulty else "never trained"
        padding = count_of(counts.padding, "padding position")
        yield verified(scan, f"padding is {how} in {how_many(run, scan)} ({padding})")
    elif scan.chunked or scan.is_packed:
        yield inapplicable(scan, "delivers packs with no padding that a mask or a special token shows")
    else:
        yield skipped(scan, "delivers no attention mask or lengths to tell padding by")


@rule
def padding_trained(run: Run) -> Iterator[Outcome]:
    """The loss counts padding.

    ## What it checks

    No position that the attention mask or the lengths call padding may have a label that the loss uses. With no mask,
    a row must not end in a trained run of pad or stop tokens.

    ## Usual causes

    - Labels are a copy of the padded input ids.
    - Labels are padded with the pad id or with 0, and the loss ignores only -100.
    - Inputs are padded on the left, and their mask on the right.
    - The attention mask is read as if 1 meant padding.

    ## How to fix it

    Set the labels to -100 wherever the attention mask is 0. Mask by position: where pad is EOS, masking by value
    hides the stop token too.

    ## What it leaves alone

    Pad equal to EOS and masked by position; a loss that ignores the pad id; one pad that is trained as the stop
    token. If the step may mask the labels itself, and its loss was not seen to score padding, the rule is skipped.
    """
    return once_for_all_loaders(judge_scans(run, _judge, reads_labels=True))

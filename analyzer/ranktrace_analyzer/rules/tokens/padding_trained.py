from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Outcome, Verified
from ranktrace_analyzer.findings.wording import agree, count_of, percent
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


def _reaches_loss(scan: Scan) -> bool:
    """Whether labels on padding count, or may yet be masked in the step."""
    consumer = scan.consumer
    if scan.labelling.only_mask:
        return bool(consumer.token_losses)
    if consumer.losses:
        return all(loss["reduced"] for loss in consumer.losses)
    return (consumer.causal or consumer.encoder_decoder) and consumer.given_labels and not consumer.edited_labels


def _trains_all_padding(scan: Scan) -> bool:
    """A translation that is as wide as its source has padding of its own, in other places."""
    return scan.sums["padding labels"] >= scan.sums["padding"]


@rule
@once_for_all_loaders
def padding_trained(run: Run) -> Iterator[Outcome]:
    """The loss counts padding.

    ## What it checks

    No position that the attention mask or the lengths call padding may have a label that the loss uses. With no mask,
    a row must not end in a trained run of pad tokens.

    ## Usual causes

    - Labels are a copy of the padded input ids.
    - Labels are padded with the pad id or with 0, and the loss ignores only -100.
    - Inputs are padded on the left, and their mask on the right.

    ## How to fix it

    Set the labels to -100 wherever the attention mask is 0. Mask by position: where pad is EOS, masking by value
    hides the stop token too.

    ## What it leaves alone

    Pad equal to EOS and masked by position; a loss that ignores the pad id; one pad that is trained as the stop
    token. If the step may mask the labels itself, the rule is skipped.
    """
    yield from no_tokens(run)
    for scan in scans(run):
        offenders = Offenders(run, scan, scan.showing(Sign.PADDING_TRAINED))
        as_stop = scan.largest["padding labels"] == 1 < scan.largest["padding"] and scan.labelling.causal
        if scan.labelling.convention == "no labels":
            yield skipped(scan, "delivers no labels or loss mask")
        elif offenders and scan.labelling.convention == "unknown" and not _trains_all_padding(scan):
            yield skipped(scan, "has labels that do not line up with its tokens")
        elif offenders and not as_stop and not _reaches_loss(scan):
            yield skipped(scan, "has labels on padding, but the step may mask them: no mean loss was seen to use them")
        elif offenders and not as_stop:
            count, rows = scan.sums["padding labels"], offenders.witness_rows
            own = int(rows.column("padding_labels")[0] or rows.column("constant_tail")[0])
            share = f"{count:,} padding positions are {percent(count, count + scan.sums['targets'])} of all targets"
            yield offenders.finding(
                f"{offenders.subject('is', 'are')} trained on {agree(offenders.count, 'its', 'their')} padding",
                offenders.excerpt(
                    f"{count_of(own, 'padding position')} of this row {agree(own, 'is', 'are')} trained too",
                    place=lambda rows: (int(rows.end[0]),) * 2,
                ),
                severity="warning" if scan.labelling.only_mask or not count else "error",
                notes=[share] * (count > 1),
                help="pad the labels and their mask on the same side as the inputs"
                if scan.slips_into_padding
                else "set labels to -100 wherever the attention mask is 0, or have the loss ignore the padding's label",
            )
        elif scan.sums["known padding"] or scan.chunked or scan.stops_known:
            padding = count_of(scan.sums["padding"], "padding position")
            how = "trained only as a stop token" if offenders else "never trained"
            yield Verified(f"padding is {how} in {how_many(run, scan)} ({padding}){of_loader(run, scan)}")
        else:
            yield skipped(scan, "delivers no attention mask or lengths to tell padding by")

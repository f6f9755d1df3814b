from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import (
    NO_TOKENIZER,
    Offenders,
    how_many,
    of_loader,
    readable,
    skipped,
    unread,
)


def _masked(run: Run, scan: Scan) -> Iterator[Finding]:
    if offenders := Offenders(run, scan, scan.showing(Sign.STOP_MASKED)):
        rows = offenders.witness_rows
        start, _ = offenders.marked(Sign.STOP_MASKED) or (0, 0)
        token = int(rows.landmarks.tokens[start])
        # Masking by value hits nearly every stop token, and a mask that slipped only some.
        mostly = scan.sums[Sign.STOP_MASKED.name] > scan.sums["trained stops"]
        by_value = mostly and token in (rows.vocabulary.pad, scan.labelling.ignore)
        slipped = not mostly and (scan.slips_into_padding or offenders.all_show(Sign.PROMPT_TRAINED, Sign.LATE_START))
        what = "a trained reply" if scan.sums["turns"] else "the trained text"
        yield offenders.finding(
            f"in {offenders.subject()}, the {rows.vocabulary.text_of(token)} that ends {what} is not trained",
            offenders.excerpt("masked, so the model does not learn to stop", Sign.STOP_MASKED),
            notes=["it is also the pad token, so masking padding by value masks it too"] * by_value,
            help="mask padding by the attention mask, or pad with another token"
            if by_value
            else "extend each trained span over the token that closes it",
            # A loss mask that was made for shifted labels ends one token early on labels that are not.
            follows=("mask-misaligned", "padding-trained") * slipped
            + ("label-shift",) * (scan.labelling.convention == "aligned"),
        )


def _absent(run: Run, scan: Scan) -> Iterator[Finding]:
    lacking = Sign.OPEN_REPLY if scan.sums["turns"] else Sign.OPEN_TEXT
    if scan.chunked or not (scan.sums["turns"] or scan.fits_tokenizer):
        return
    # The last sample of a pack may be cut where the pack overflows.
    offenders = Offenders(run, scan, scan.showing(lacking).filter(~scan.capped, ~shows(Sign.OVERFLOW)))
    stop = scan.vocabulary.text_of(scan.vocabulary.terminator or scan.vocabulary.eos)
    # Plain documents may be split into parts, of which only the last has an end.
    if offenders and (scan.sums["turns"] or len(offenders.rows) > scan.sums["closed"]):
        yield offenders.finding(
            f"{offenders.subject('ends', 'end')} with no stop token, though shorter than the longest",
            offenders.excerpt("no stop token follows", lacking),
            severity="warning",
            help=f"append {stop} to each sample, and train it",
            follows=("pack-boundary",),
        )


@rule
def stop_token_masked(run: Run) -> Iterator[Outcome]:
    """The token that ends a trained reply or sample is masked or missing, so the model does not learn to stop.

    ## What it checks

    In training, each trained reply must end in a trained stop token: EOS, a generation stop id, or the template's
    terminator. In a template with no terminator, the next header is the stop. Text with no turns must end in a
    trained EOS.

    ## Usual causes

    - The pad token is EOS or the terminator, and the collator masks padding by value.
    - The reply's span ends one token early.
    - The tokenizer adds no EOS, and nothing else does.

    ## How to fix it

    Mask padding by the attention mask, or pad with another token. Append EOS to each sample, and train it.

    ## What it leaves alone

    Terminators of prompts and of replies that are not trained; the newline after a terminator; terminators that are
    not EOS; samples that are cut at the length limit; chunks of a stream; evaluation.
    """
    yield from unread(run)
    for scan in readable(run):
        if scan.loader.phase != "train":
            continue
        if not scan.labelling.generative:
            yield skipped(scan, "has no labels that ask for generated text")
        elif not scan.stops_known:
            yield skipped(scan, NO_TOKENIZER)
        elif findings := [*_masked(run, scan), *_absent(run, scan)]:
            yield from findings
        elif scan.sums["trained replies"]:
            replies = count_of(scan.sums["trained replies"], "trained reply", "trained replies")
            yield Verified(f"no stop token is masked or missing in {replies}{of_loader(run, scan)}")
        elif scan.sums["stops"] and scan.sums["targets"] and not scan.sums["turns"]:
            yield Verified(f"no stop token after trained text is masked in {how_many(run, scan)}{of_loader(run, scan)}")
        else:
            yield skipped(scan, "has no trained reply or sample that reaches its end")

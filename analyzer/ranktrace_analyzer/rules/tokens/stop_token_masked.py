from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector, shows
from ranktrace_analyzer.derived.tokens.vocabulary import SPECIAL, STOP
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    skipped,
    verified,
    without_labels,
    without_tokenizer,
)

STOP_MASKED = Sign()


@detector
def _masked_stops(block: Block) -> Found:
    rows, turns, marks = block.rows, block.turns, block.rows.landmarks
    if block.has_replies:
        own = block.trained_replies
        stop, has_stop = turns.end[own], turns.closed[own]
        if rows.vocabulary.terminator is None:  # the next header stops a reply
            by_header = ~has_stop & ~turns.is_last[own] & marks.are(turns.limit[own], SPECIAL)
            stop, has_stop = np.where(by_header, turns.limit[own], stop), has_stop | by_header
        yield at_tokens(STOP_MASKED, stop[has_stop & ~rows.is_trained(stop)])
    if len(own := block.trained_texts):
        stops = marks.where(STOP)
        inside = rows.segment_start[own].searchsorted(stops) - 1
        stops = stops[(inside >= 0) & (stops < rows.segment_end[own][inside])]
        ends_trained_text = rows.is_trained(stops - 1) & ~marks.are(stops - 1, STOP)
        yield at_tokens(STOP_MASKED, stops[ends_trained_text & ~rows.is_trained(stops)])


def _masked(scan: Scan, faulty: FaultyRows) -> Finding:
    rows = faulty.witness_rows
    start, _ = faulty.marked(STOP_MASKED) or (0, 0)
    token = int(rows.landmarks.tokens[start])
    # Masking by value hits nearly every stop token, and a mask that slipped only some.
    mostly = scan.counts.signs[STOP_MASKED] > scan.counts.trained_stops
    notes, advice, follows = [], "extend each trained span over the token that closes it", []
    if mostly and token in (rows.vocabulary.pad, scan.labelling.ignore):
        notes = ["it is also the pad token, so masking padding by value masks it too"]
        advice = "mask padding by its position, or pad with another token"
    if not mostly:
        follows += ["mask-misaligned", "padding-trained"] if scan.slips_into_padding else ["mask-misaligned"]
    if scan.labelling.convention == "aligned":  # a loss mask that was made for shifted labels ends one token early
        follows.append("label-shift")
    what = "a trained reply" if scan.counts.turns else "the trained text"
    return faulty.finding(
        f"in {faulty.subject()}, the {rows.vocabulary.text_of(token)} that ends {what} is not trained",
        faulty.excerpt("masked, so the model does not learn to stop", STOP_MASKED),
        notes=notes,
        help=advice,
        follows=tuple(follows),
    )


def _absent(run: Run, scan: Scan) -> Iterator[Finding]:
    lacking = shapes.OPEN_REPLY if scan.counts.turns else shapes.OPEN_TEXT
    if scan.chunked or not (scan.counts.turns or scan.fits_tokenizer):
        return
    # The last sample of a pack may be cut where the pack overflows.
    faulty = FaultyRows(run, scan, scan.showing(lacking).where(~scan.at_limit, ~shows(shapes.OVERFLOW)))
    stop = scan.vocabulary.text_of(scan.vocabulary.terminator or scan.vocabulary.eos)
    # Plain documents may be split into parts, of which only the last has an end.
    if faulty and (scan.counts.turns or len(faulty.rows) > scan.counts.closed):
        yield faulty.finding(
            f"{faulty.subject('ends', 'end')} with no stop token, though shorter than the longest",
            faulty.excerpt("no stop token follows", lacking),
            severity="warning",
            help=f"append {stop} to each sample, and train it",
            follows=("pack-boundary",),
        )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    counts = scan.counts
    if scan.loader.phase != "train":
        yield inapplicable(scan, "is not trained on")
        return
    if not scan.labelling.generative or not scan.stops_known:
        yield without_tokenizer(scan) if scan.labelling.generative else without_labels(scan)
        return
    faulty = FaultyRows(run, scan, scan.showing(STOP_MASKED))
    findings = [_masked(scan, faulty)] if faulty else []
    if findings := [*findings, *_absent(run, scan)]:
        yield from findings
    elif ended := counts.trained_replies - counts.signs[shapes.OPEN_REPLY]:
        replies = count_of(ended, "trained reply", "trained replies")
        statement = f"the stop token is trained in all {replies} that reach their ends"
        yield Verified(statement, scan.loader.name, ended, counts.trained_replies)
    elif (counts.stops or counts.closed) and counts.targets and not counts.turns:
        yield verified(scan, f"no stop token after trained text is masked in {how_many(run, scan)}")
    else:
        yield skipped(scan, "has no trained reply or sample that reaches a stop token")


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
    return judge_scans(run, _judge, reads_ids=True, reads_labels=True)

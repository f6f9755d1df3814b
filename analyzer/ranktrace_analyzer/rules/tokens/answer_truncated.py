from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Outcome, Verified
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

_MANY = 0.1  # of the samples; a few long replies are cut in most datasets


def _check(run: Run, scan: Scan) -> Iterator[Outcome]:
    cut_sign = (
        Sign.OPEN_REPLY
        if scan.sums["turns"]
        else Sign.OPEN_TEXT
        if scan.labelling.convention == "seq2seq"
        else Sign.OPEN_COMPLETION
    )
    # A sample that is left with no target is a case of masked-labels.
    rows = scan.showing(Sign.NO_REPLY, cut_sign).filter(scan.capped, ~shows(Sign.NO_TARGET, Sign.NO_TARGET_AT_EDGE))
    if len(scan.showing(cut_sign).filter(~scan.capped)) > len(rows):  # shorter ones lack their stop tokens too
        rows = rows.filter(shows(Sign.NO_REPLY))
    unreached, cut = (Offenders(run, scan, rows.filter(shows(each))) for each in (Sign.NO_REPLY, cut_sign))
    limit = f"the limit of {count_of(scan.cut_length, 'token')}"
    advice = "raise the length limit, cut the prompt instead of the reply, or drop samples that do not fit"
    many = len(cut.rows) > 1 and len(cut.rows) > _MANY * scan.sums["labelled rows"]
    loses_all = len(scan.showing(Sign.NO_TARGET).filter(scan.capped)) > 0
    if unreached:
        offenders = Offenders(run, scan, rows)
        yield offenders.finding(
            f"{unreached.subject('is', 'are')} cut at {limit} before any reply",
            unreached.excerpt("it ends here, with no reply", Sign.NO_REPLY),
            severity="warning",
            notes=[f"{cut.subject('loses', 'lose')} the end of a reply"] if cut else [],
            help=advice,
        )
    elif cut:
        yield cut.finding(
            f"{cut.subject('loses', 'lose')} the end of a reply at {limit}",
            cut.excerpt("it ends here, with no stop token", cut_sign),
            severity="warning" if many else "note",
            notes=["the model never sees these replies end"],
            follows=("identical-pair", "pack-boundary", *["masked-labels"] * loses_all),
            help=advice,
        )
    if not unreached and not many and not loses_all:
        but = f", but for {cut.count:,}" if cut else ""
        yield Verified(
            f"no reply is cut short in {how_many(run, scan)} of up to {count_of(scan.cap, 'token')}{but}"
            + of_loader(run, scan)
        )


@rule
def answer_truncated(run: Run) -> Iterator[Outcome]:
    """The length limit cuts samples before their replies, or cuts the end off many replies.

    ## What it checks

    Samples that are as long as the longest are taken to be at the limit. It warns if any of them never reaches a
    reply, or if more than a tenth of all samples stop inside a trained reply. Fewer than that give a note.

    ## Usual causes

    - `max_length` is too small for the prompts, or is still a library's default.
    - A long system prompt or a tool list takes most of the room.

    ## How to fix it

    Raise the limit, cut the prompt instead of the reply, or drop the samples that do not fit.

    ## What it leaves alone

    Chunks of one size cut from a stream; documents with loss on everything; a long chat that is cut in a later
    question; samples that just fit. A sample that is left with no target is reported by `masked-labels`.
    """
    yield from unread(run)
    for scan in readable(run):
        if not scan.labelling.generative or scan.prompts_only:
            yield skipped(scan, "has no labels that ask for generated text")
        elif scan.chunked:
            yield skipped(scan, "delivers chunks of one size, which cut samples on purpose")
        elif not scan.sums["turns"] and not scan.stops_known:
            yield skipped(scan, NO_TOKENIZER)
        else:
            yield from _check(run, scan)

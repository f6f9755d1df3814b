from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Sign, shows
from ranktrace_analyzer.findings.outcomes import Outcome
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

MANY_CUT = 0.1  # of the samples; a few long replies are cut in most datasets
_ADVICE = "raise the length limit, cut the prompt instead of the reply, or drop samples that do not fit"


def _sign_of_a_cut(scan: Scan) -> Sign:
    if scan.counts.turns:
        return shapes.OPEN_REPLY
    return shapes.OPEN_TEXT if scan.labelling.convention == "seq2seq" else shapes.OPEN_COMPLETION


def _cut_replies(run: Run, scan: Scan) -> Iterator[Outcome]:
    cut_sign = _sign_of_a_cut(scan)
    # A sample that is left with no target is a case of masked-labels.
    has_target = ~shows(shapes.NO_TARGET, shapes.NO_TARGET_AT_EDGE)
    # Where shorter chats end in a tool's result too, that is the data's own form.
    is_form = len(scan.showing(shapes.UNANSWERED_TOOL).where(~scan.at_limit)) > 0
    unanswered = [shapes.NO_REPLY] if is_form else [shapes.NO_REPLY, shapes.UNANSWERED_TOOL]
    rows = scan.showing(*unanswered, cut_sign).where(scan.at_limit, has_target, ~scan.lost_reply_header)
    lacks_stops = len(scan.showing(cut_sign).where(~scan.at_limit)) > len(rows)
    if lacks_stops:
        rows = rows.where(shows(*unanswered))
    unreached, cut = (FaultyRows(run, scan, rows.where(shows(*each))) for each in (unanswered, [cut_sign]))
    limit = f"the limit of {count_of(scan.cut_length, 'token')}"
    are_many = len(cut.rows) > 1 and len(cut.rows) > MANY_CUT * scan.counts.labelled_rows
    loses_all = len(scan.showing(shapes.NO_TARGET).where(scan.at_limit)) > 0
    if unreached:
        reply = "any reply" if unreached.all_show(shapes.NO_REPLY) else "the final reply"
        yield FaultyRows(run, scan, rows).finding(
            f"{unreached.subject('is', 'are')} cut at {limit} before {reply}",
            unreached.excerpt("it ends here, with no reply", *unanswered),
            severity="warning",
            notes=[f"{cut.subject('loses', 'lose')} the end of a reply"] if cut else [],
            help=_ADVICE,
        )
        return
    if cut:
        causes = ("identical-pair", "pack-boundary")
        yield cut.finding(
            f"{cut.subject('loses', 'lose')} the end of a reply at {limit}",
            cut.excerpt("it ends here, with no stop token", cut_sign),
            severity="warning" if are_many else "note",
            notes=["the model never sees these replies end"],
            follows=(*causes, "masked-labels") if loses_all else causes,
            help=_ADVICE,
        )
    if loses_all:
        yield skipped(scan, "has samples with no target, which a length limit may have caused")
    elif lacks_stops:
        yield skipped(scan, "ends replies with no stop token at any length, so a cut one looks like the rest")
    elif not are_many:
        but = f", but for {cut.count:,}" if cut else ""
        yield verified(
            scan, f"no reply is cut short in {how_many(run, scan)} of up to {count_of(scan.longest, 'token')}{but}"
        )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    has_replies = scan.counts.turns or scan.counts.prompted or scan.labelling.convention == "seq2seq"
    if not scan.labelling.generative:
        yield without_labels(scan)
    elif scan.prompts_only or not has_replies:
        yield inapplicable(scan, "has no replies after prompts")
    elif scan.chunked:
        yield inapplicable(scan, "delivers chunks of one size, which cut samples on purpose")
    elif not scan.stops_known and not scan.counts.turns:
        yield without_tokenizer(scan)
    elif not scan.shows_cuts:
        yield skipped(scan, "has rows of one length and no stop token, so a cut one looks like the rest")
    else:
        yield from _cut_replies(run, scan)


@rule
def answer_truncated(run: Run) -> Iterator[Outcome]:
    """The length limit cuts samples before their replies, or cuts the end off many replies.

    ## What it checks

    Samples that are as long as the longest are taken to be at the limit. It warns if any of them never reaches a
    reply, or the reply to a tool's result, or if more than a tenth of all samples stop inside a trained reply. Fewer
    than that give a note.

    ## Usual causes

    - `max_length` is too small for the prompts, or is still a library's default.
    - A long system prompt or a tool list takes most of the room.

    ## How to fix it

    Raise the limit, cut the prompt instead of the reply, or drop the samples that do not fit.

    ## What it leaves alone

    Chunks of one size cut from a stream; documents with loss on everything; a long chat that is cut in a later
    question; samples that just fit. A sample that is left with no target is reported by `masked-labels`.
    """
    return judge_scans(run, _judge, reads_ids=True, reads_labels=True)

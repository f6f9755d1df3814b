from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector, shows
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.roles import ASSISTANT, USER
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.answer_truncated import MANY_CUT
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    skipped,
    verified,
    without_labels,
    without_turns,
)

QUESTION_CUT = Sign()  # at the start of a row whose only question has lost its beginning

_ADVICE = "raise the length limit, drop samples that do not fit, or shorten a question before the template is applied"


@detector
def _cut_questions(block: Block) -> Found:
    rows, turns = block.rows, block.turns
    if block.has_replies:
        is_cut = turns.segments_with(block.trained_replies) & ~turns.roles_present[USER] & ~turns.starts_whole
        yield at_tokens(QUESTION_CUT, rows.segment_start[is_cut & turns.roles_present[ASSISTANT]])


def _findings(run: Run, scan: Scan) -> Iterator[Finding]:
    limit = f"the limit of {count_of(scan.cut_length, 'token')}"
    if faulty := FaultyRows(run, scan, scan.kept.where(scan.lost_reply_header)):
        yield faulty.finding(
            f"in {faulty.subject()}, {limit} cuts off the end of the prompt, with the reply's header",
            faulty.excerpt("the reply begins here, inside the question", shapes.HEADLESS_REPLY),
            severity="warning",
            notes=["the model learns to answer before it is asked to"],
            help=_ADVICE,
        )
    if faulty := FaultyRows(run, scan, scan.kept.where(shows(QUESTION_CUT), pl.col("length") == scan.longest)):
        yield faulty.finding(
            f"in {faulty.subject()}, {limit} cuts off the start of the only question, and keeps its reply",
            faulty.excerpt("the row begins here, inside the question", QUESTION_CUT),
            severity="warning" if len(faulty.rows) > MANY_CUT * scan.counts.rows else "note",
            help=_ADVICE,
        )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not scan.counts.turns:
        yield without_turns(scan)
    elif not scan.labelling.causal:
        yield without_labels(scan)
    elif scan.chunked:
        yield inapplicable(scan, "delivers chunks of one size, which cut samples on purpose")
    elif findings := list(_findings(run, scan)):
        yield from findings
        if all(finding.severity == "note" for finding in findings):
            yield verified(scan, f"no trained reply has lost its header in {how_many(run, scan)}")
    elif scan.has(shapes.HEADLESS_REPLY, QUESTION_CUT):
        yield skipped(scan, "has replies with no whole prompt, in rows that no length limit was seen to cut")
    elif not scan.has_prompts and len(scan.showing(shapes.NO_REPLY).where(scan.at_limit)):
        yield skipped(scan, "masks no prompt, so a reply that lost its header looks like the end of a question")
    else:
        statement = f"no trained reply has lost its header, or the start of its only question, in {how_many(run, scan)}"
        yield verified(scan, statement)


@rule
def prompt_truncated(run: Run) -> Iterator[Outcome]:
    """The length limit cut a prompt or its reply header, and kept the reply.

    ## What it checks

    Rows that are as long as the longest. In none may a masked question run straight into trained text that ends as a
    reply does, and at most a tenth may begin inside their only question; fewer give a note. A cut in the middle of a
    question cannot be seen.

    ## Usual causes

    - A framework shares the limit out between prompt and reply, and cuts each at its end, after the template.
    - Rows are cut on the left.

    ## How to fix it

    Raise the limit, drop the samples that do not fit, or shorten the question before the template is applied.

    ## What it leaves alone

    Whole early turns that were dropped; a cut in an early turn, where a whole question follows; chunks of a stream.
    """
    return judge_scans(run, _judge, reads_ids=True, reads_labels=True)

from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.rows import count_between
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.findings.wording import join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, verified, without_labels, without_turns

UNCLOSED = Sign()  # at the last token of a reply that opens a block


@detector
def _unclosed_blocks(block: Block) -> Found:
    turns, marks = block.turns, block.rows.landmarks
    if not block.has_replies or not block.rows.vocabulary.blocks:
        return
    own = block.trained_replies
    own = own[turns.closed[own] | ~turns.is_last[own]]  # the others were cut
    start, end = turns.header[own], turns.end[own]
    for opener, closer in block.rows.vocabulary.blocks:
        openers = marks.where_id(opener)
        # A closing token may itself end the reply.
        is_open = count_between(openers, start, end) > count_between(marks.where_id(closer), start, end + 1)
        yield at_tokens(UNCLOSED, openers[openers.searchsorted(end[is_open]) - 1])


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    vocabulary = scan.vocabulary
    if not scan.counts.turns:
        yield without_turns(scan)
    elif not vocabulary.blocks:
        yield inapplicable(scan, "has a tokenizer with no tokens that open and close reasoning or a tool call")
    elif not scan.labelling.causal:
        yield without_labels(scan)
    elif faulty := FaultyRows(run, scan, scan.showing(UNCLOSED)):
        start, _ = faulty.marked(UNCLOSED) or (0, 0)
        opener = int(faulty.witness_rows.landmarks.tokens[start])
        yield faulty.finding(
            f"{faulty.subject('trains', 'train')} a reply that opens a block and ends without closing it",
            faulty.excerpt(f"no {vocabulary.text_of(dict(vocabulary.blocks)[opener])} follows", UNCLOSED),
            severity="warning",
            help="drop or finish these records: the text was probably cut off when it was generated",
        )
    else:
        names = join_words([vocabulary.text_of(opener) for opener, _ in vocabulary.blocks[:4]])
        yield verified(scan, f"no trained reply leaves {names} open in {how_many(run, scan)}")


@rule
def unclosed_block(run: Run) -> Iterator[Outcome]:
    """A trained reply opens a block of reasoning or a tool call, and ends without closing it.

    ## What it checks

    For each pair of added tokens such as `<think>` and `</think>`, a trained reply that reaches its end must close as
    many blocks as it opens. Tags that are plain text to the tokenizer are not seen.

    ## Usual causes

    - The teacher model reached its length limit while it was reasoning.
    - A cleaning step removed the closing tag, or everything after it.

    ## How to fix it

    Drop or finish those records.

    ## What it leaves alone

    Replies that the length limit cut, which `answer-truncated` reports; replies that are not trained; a block that
    the prompt opens and the reply closes.
    """
    return judge_scans(run, _judge, reads_ids=True, reads_labels=True)

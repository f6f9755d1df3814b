from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.tokens.rows import count_between
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector
from ranktrace_analyzer.derived.tokens.vocabulary import STOP
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.findings.roles import TOOL
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    verified,
    without_labels,
    without_tokenizer,
)

EMPTY_REPLY = Sign()  # at its terminator


@detector
def _empty_replies(block: Block) -> Found:
    rows, turns, marks = block.rows, block.turns, block.rows.landmarks
    if not block.has_replies:
        return
    own = turns.replies[turns.closed[turns.replies] & rows.labelled[turns.row[turns.replies]]]
    own = own[turns.words(own) >= turns.end[own]]
    calls = count_between(marks.where_id(rows.vocabulary.call), turns.name_end[own], turns.end[own]) > 0
    calls |= (np.pad(turns.role, (0, 1))[own + 1] == TOOL) & ~turns.is_last[own]
    ends = turns.end[own[~calls]]
    yield at_tokens(EMPTY_REPLY, ends[rows.is_trained(ends)])


@detector
def _empty_completions(block: Block) -> Found:
    rows, own = block.rows, block.trained_texts
    if rows.labelling.causal and len(own):
        # A pack may begin with the last token of a sample that was cut.
        own = own[(rows.segment_targets[own] == 1) & (rows.segment_end[own] - rows.segment_start[own] > 2)]
        ends = rows.segment_end[own] - 1
        yield at_tokens(EMPTY_REPLY, ends[rows.landmarks.are(ends, STOP) & rows.is_trained(ends)])


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    counts = scan.counts
    if scan.loader.phase != "train":
        yield inapplicable(scan, "is not trained on")
    elif not scan.labelling.generative:
        yield without_labels(scan)
    elif not scan.labelling.causal or not (counts.turns or counts.prompted):
        yield inapplicable(scan, "has no replies after prompts")
    elif not scan.stops_known:
        yield without_tokenizer(scan)
    elif scan.chunked and not counts.turns:
        yield inapplicable(scan, "delivers chunks of one size, which cut samples on purpose")
    elif faulty := FaultyRows(run, scan, scan.showing(EMPTY_REPLY)):
        yield faulty.finding(
            f"{faulty.subject('trains', 'train')} a reply that holds nothing but its terminator",
            faulty.excerpt("the model learns to say nothing here", EMPTY_REPLY),
            severity="warning",
            help="see that the config names the column that holds the replies, and drop records whose reply is empty",
            follows=("label-shift", "mask-misaligned"),
        )
    else:
        yield verified(scan, f"no trained reply is empty in {how_many(run, scan)}")


@rule
def empty_reply(run: Run) -> Iterator[Outcome]:
    """A trained reply holds nothing but its terminator.

    ## What it checks

    Between the header of a reply and its trained terminator must lie more than white space and the template's own
    tokens. Where rows have no turns, a masked prompt must be followed by more than a stop token.

    ## Usual causes

    - The config names the wrong column, or some records keep their reply under another key.
    - A generation failed or was filtered, and its record was kept.

    ## How to fix it

    Name the right column, and drop the records whose reply is empty.

    ## What it leaves alone

    A turn that is only a tool call; a reply that is not trained; an empty transcript of a speech model; evaluation.
    """
    return judge_scans(run, _judge, reads_ids=True, reads_labels=True)

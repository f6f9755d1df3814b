from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.tokens.consumers import Consumer
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, at_tokens, detector
from ranktrace_analyzer.derived.tokens.vocabulary import SPACE, STOP, Vocabulary
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    once_for_all_loaders,
    verified,
    without_tokenizer,
)

TWO_STARTS, TWO_STOPS, START_IN_LABELS = Sign(), Sign(), Sign()
OPENED_ROWS = 0.9  # with no tokenizer, a model's BOS is believed only if this many of the rows start with it

_FAULTS = {
    TWO_STARTS: (
        "start",
        ("starts", "start"),
        "with {} twice",
        "the template writes it and the tokenizer adds it again: tokenize with add_special_tokens=False",
    ),
    START_IN_LABELS: (
        "decoder",
        ("has", "have"),
        "labels that begin with {}, which the model puts before them again",
        "cut the token off the labels: compare it with the model's `decoder_start_token_id`, and not with BOS",
    ),
    TWO_STOPS: (
        "stop",
        ("has", "have"),
        "a reply that ends with {} twice",
        "the template closes each reply itself: remove the token from the replies' text, and do not append it",
    ),
}


def _has_own_bos(vocabulary: Vocabulary) -> bool:
    return vocabulary.bos not in (None, vocabulary.eos, vocabulary.pad)


def _prepends_start(vocabulary: Vocabulary, consumer: Consumer) -> bool:
    return vocabulary.decoder_start is not None and "behind" in consumer.decoder_inputs


@detector
def _doubled_starts(block: Block) -> Found:
    rows, marks, vocabulary = block.rows, block.rows.landmarks, block.rows.vocabulary
    if not rows.has_tokens:
        return
    if _has_own_bos(vocabulary):
        starts = rows.segment_start[rows.segment_end - rows.segment_start > 2]
        starts = starts[(marks.at(starts) == vocabulary.bos) & (marks.at(starts + 1) == vocabulary.bos)]
        yield Marks(TWO_STARTS, starts, starts + 2)
    if _prepends_start(vocabulary, block.consumer):
        starts = rows.start[rows.decoder & (rows.end - rows.start > 1)]
        yield at_tokens(START_IN_LABELS, starts[marks.at(starts) == vocabulary.decoder_start])


def _stop_again(rows: Rows, stops: np.ndarray, limits: np.ndarray) -> Marks:
    """The same token may come after a newline."""
    marks = rows.landmarks
    again = stops + 1 + marks.are(stops + 1, SPACE)
    token = marks.at(stops)
    # More than two are padding, and a token that also begins samples may be beginning the next.
    is_pair = (marks.at(again + 1) != token) | (again + 1 == limits)
    # With no mask, a stop token after the newline is padding, unless it is trained and the only one.
    is_alone = rows.is_trained(again) & (marks.at(again + 1) != token)
    is_pair &= (again == stops + 1) | ~rows.unmasked[marks.row_of(stops)] | is_alone
    chosen = (marks.at(again) == token) & (again < limits) & is_pair & (token != rows.vocabulary.bos)
    return Marks(TWO_STOPS, stops[chosen], again[chosen] + 1)


@detector
def _doubled_stops(block: Block) -> Found:
    rows, turns, marks = block.rows, block.turns, block.rows.landmarks
    if not rows.has_tokens:
        return
    closed = turns.replies[turns.closed[turns.replies]]
    yield _stop_again(rows, turns.end[closed], turns.limit[closed])
    if rows.vocabulary.markers:
        # A reply in a field of its own has no header. With no mask, its second stop token may be padding.
        own = np.flatnonzero(~turns.roles_present[0] & (rows.segment_end - rows.segment_start > 3))
        ends = rows.segment_end[own]
        has_space = marks.are(ends - 2, SPACE)
        stops = ends - 2 - has_space
        is_first = marks.are(stops, STOP) & ~marks.are(stops - 1, STOP)
        chosen = is_first & (has_space | ~rows.unmasked[rows.segment_row[own]])
        yield _stop_again(rows, stops[chosen], ends[chosen])


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    counts = scan.counts
    if not (counts.turns or scan.fits_tokenizer or counts.opened >= OPENED_ROWS * counts.rows):
        yield without_tokenizer(scan)
        return
    for sign, (kind, verbs, text, advice) in _FAULTS.items():
        if faulty := FaultyRows(run, scan, scan.showing(sign)):
            start, _ = faulty.marked(sign) or (0, 0)
            token = scan.vocabulary.text_of(int(faulty.witness_rows.landmarks.tokens[start]))
            message = f"{faulty.subject(*verbs)} {text.format(token)}"
            yield faulty.finding(message, faulty.excerpt("twice", sign), severity="warning", help=advice, kind=kind)
    watched = ["BOS"] if _has_own_bos(scan.vocabulary) else []
    if _prepends_start(scan.vocabulary, scan.consumer):
        watched.append("decoder's start token")
    if counts.turns or (scan.vocabulary.markers and counts.closed):
        watched.append("reply's terminator")
    if not watched:
        yield inapplicable(scan, "has no turns, and its tokenizer has no BOS of its own")
    elif not scan.has(*_FAULTS):
        yield verified(
            scan, f"no {' or '.join(watched)} is doubled in {how_many(run, scan)}", counts.rows - counts.unread_rows
        )


@rule
def doubled_special_token(run: Run) -> Iterator[Outcome]:
    """A sample starts with BOS twice, or a reply ends with its terminator twice.

    ## What it checks

    The first two tokens of each sample, inside packs too, and what follows each reply's terminator, also after a
    newline. A model that is trained on two BOS is later prompted with one. A decoder's labels must not begin with the
    start token that the model puts before them.

    ## Usual causes

    - Text from `apply_chat_template(tokenize=False)` is tokenized with special tokens added again.
    - Replies already end in EOS, or a trainer appends EOS after the template's own.

    ## How to fix it

    Tokenize rendered text with `add_special_tokens=False`, and leave the end of a reply to the template.

    ## What it leaves alone

    BOS before every turn or document; a tokenizer whose BOS is also EOS or pad; a tokenizer with no BOS; a terminator
    that is followed by a different EOS.
    """
    return once_for_all_loaders(judge_scans(run, _judge, reads_ids=True))

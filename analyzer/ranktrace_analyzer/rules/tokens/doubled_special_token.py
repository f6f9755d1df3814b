from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, detector
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary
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

TWO_STARTS, TWO_STOPS = Sign(), Sign()
OPENED_ROWS = 0.9  # with no tokenizer, a model's BOS is believed only if this many of the rows start with it

_FAULTS = {
    TWO_STARTS: (
        "start",
        ("starts", "start"),
        "with {} twice",
        "the template writes it and the tokenizer adds it again: tokenize with add_special_tokens=False",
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


@detector
def _doubles(block: Block) -> Found:
    rows, turns, marks, bos = block.rows, block.turns, block.rows.landmarks, block.rows.vocabulary.bos
    if not rows.has_tokens:
        return
    if _has_own_bos(rows.vocabulary):
        starts = rows.segment_start[rows.segment_end - rows.segment_start > 2]
        starts = starts[(marks.at(starts) == bos) & (marks.at(starts + 1) == bos)]
        yield Marks(TWO_STARTS, starts, starts + 2)
    closed = turns.replies[turns.closed[turns.replies]]
    stops = turns.end[closed]
    twice = (marks.at(stops) == marks.at(stops + 1)) & (stops + 1 < turns.limit[closed])
    stops, limits = stops[twice], turns.limit[closed[twice]]
    # More than two are padding, and a token that also begins samples may be beginning the next.
    is_pair = (marks.at(stops + 2) != marks.at(stops)) | (stops + 2 == limits)
    stops = stops[is_pair & (marks.at(stops) != bos)]
    yield Marks(TWO_STOPS, stops, stops + 2)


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
    if counts.turns:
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

    The first two tokens of each sample, inside packs too, and the token after each reply's terminator. A model that
    is trained on two BOS is later prompted with one.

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

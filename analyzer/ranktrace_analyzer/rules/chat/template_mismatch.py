from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.tokens.rows import count_between
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector
from ranktrace_analyzer.derived.tokens.strips import decoder
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.roles import USER
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import (
    inapplicable,
    judge_scans,
    once_for_all_loaders,
    skipped,
    without_turns,
)

PROMPTED_REPLY = Sign()  # at the header of a reply that follows a question
OTHER_PROMPT = Sign()  # the same, where the tokens are not those of the generation prompt
CONVERSATION, OTHER_OPENING = Sign(), Sign()


def _prompted_replies(turns: Turns) -> np.ndarray:
    """Their headers."""
    own = turns.replies[turns.replies > 0]
    own = own[(turns.role[own - 1] == USER) & (turns.segment[own - 1] == turns.segment[own])]
    is_whole = turns.header[own] + len(turns.rows.vocabulary.reply_prompt) <= turns.limit[own]
    return turns.header[own[is_whole | turns.rows.vocabulary.markers_from_rows]]


def _differ(tokens: np.ndarray, starts: np.ndarray, expected: tuple[int, ...]) -> np.ndarray:
    differs = np.zeros(len(starts), bool)
    for offset, token in enumerate(expected):
        differs |= tokens.take(starts + offset, mode="clip") != token
    return differs


@detector
def _prompts(block: Block) -> Found:
    rows, vocabulary, tokens = block.rows, block.rows.vocabulary, block.rows.landmarks.tokens
    if not vocabulary.reply_prompt or not len(block.turns):
        return
    headers, expected = _prompted_replies(block.turns), vocabulary.before_reply + vocabulary.reply_prompt
    yield at_tokens(PROMPTED_REPLY, headers)
    yield at_tokens(OTHER_PROMPT, headers[_differ(tokens, headers - len(vocabulary.before_reply), expected)])
    if vocabulary.opening:
        starts = rows.segment_start[block.turns.starts_whole]
        yield at_tokens(CONVERSATION, starts)
        # Padding that no mask tells of may come before it.
        first_headers = block.turns.header[block.turns.header.searchsorted(starts)]
        is_missing = count_between(rows.landmarks.where_id(vocabulary.opening[0]), starts, first_headers) == 0
        yield at_tokens(OTHER_OPENING, starts[is_missing])


def _side_by_side(run: Run, faulty: FaultyRows, start: int, expected: tuple[int, ...], size: int = 0) -> Table:
    """The template's tokens over at least `size` of the witness's, with the first that differs marked."""
    rows = faulty.witness_rows
    found = rows.landmarks.tokens[max(start, 0) :][: max(size, len(expected))].tolist()
    first = next((at for at, (one, other) in enumerate(zip(expected, found)) if one != other), len(found))
    texts = decoder(run, rows.vocabulary)
    cells = {"template": texts(list(expected)), "training": texts(found)}
    return Table({name: [f"'{text}'" for text in own] for name, own in cells.items()}, [first], "they part here")


def _other_format(run: Run, scan: Scan) -> Finding:
    faulty = FaultyRows(run, scan, scan.showing(PROMPTED_REPLY))
    header, _ = faulty.marked(PROMPTED_REPLY) or (0, 0)
    turns = Turns(faulty.witness_rows)
    size = int(turns.body[turns.header.searchsorted(header)]) - header
    return faulty.finding(
        f"{faulty.subject('is', 'are')} not in the format of the tokenizer's chat template",
        _side_by_side(run, faulty, header, scan.vocabulary.reply_prompt, size),
        severity="warning",
        notes=["these are the headers of a reply; at inference the model is prompted with the template's"],
        help="train with the template that belongs to this model, or save the tokenizer with the one that is trained",
        kind="format",
    )


def _other_prompt(run: Run, scan: Scan) -> Finding:
    faulty, vocabulary = FaultyRows(run, scan, scan.showing(OTHER_PROMPT)), scan.vocabulary
    header, _ = faulty.marked(OTHER_PROMPT) or (0, 0)
    expected = vocabulary.before_reply + vocabulary.reply_prompt
    return faulty.finding(
        f"in {faulty.subject()}, the tokens before a reply are not those that end the template's generation prompt",
        _side_by_side(run, faulty, header - len(vocabulary.before_reply), expected),
        severity="warning",
        notes=["at inference the model must go on from tokens that it was not trained on"],
        help="make the generation prompt a prefix of the training row, token for token: a space at its end merges "
        "into the reply's first word",
        kind="prompt",
    )


def _other_opening(run: Run, scan: Scan) -> Finding:
    faulty = FaultyRows(run, scan, scan.showing(OTHER_OPENING))
    start, _ = faulty.marked(OTHER_OPENING) or (0, 0)
    opening = scan.vocabulary.text_of(scan.vocabulary.opening[0])
    return faulty.finding(
        f"{faulty.subject('lacks', 'lack')} the {opening} that the chat template begins a conversation with",
        _side_by_side(run, faulty, start, scan.vocabulary.opening),
        severity="warning",
        help="tokenize what the template renders, and keep its first token",
        kind="opening",
    )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    vocabulary, signs = scan.vocabulary, scan.counts.signs
    replies, differing = signs[PROMPTED_REPLY], signs[OTHER_PROMPT]
    if not scan.counts.turns:
        yield without_turns(scan)
    elif not vocabulary.reply_prompt:
        remedy = "if its tokenizer has one, name it with --tokenizer"
        yield skipped(scan, "has turns, and no chat template's generation prompt to compare them with", remedy)
    elif not replies:
        yield inapplicable(scan, "has no reply that follows a question")
    elif vocabulary.markers_from_rows:
        yield _other_format(run, scan)
    # A few replies may begin with white space of their own, and a few rows be cut at their start.
    elif 2 * differing > replies:
        yield _other_prompt(run, scan)
    elif 2 * signs[OTHER_OPENING] > signs[CONVERSATION] and not scan.chunked:
        yield _other_opening(run, scan)
    else:
        total = count_of(replies, "reply", "replies")
        which = f"{replies - differing:,} of {total}" if differing else f"all {total}"
        how = "though its last white space is split otherwise" if vocabulary.respells_spaces else "token for token"
        statement = f"the end of the template's generation prompt comes before {which}, {how}"
        yield Verified(statement, scan.loader.name, replies, replies)


@rule
def template_mismatch(run: Run) -> Iterator[Outcome]:
    """The model is trained on other tokens than its chat template will prompt it with.

    ## What it checks

    The rows must mark their turns as the tokenizer's own chat template does. Before most replies must come the very
    tokens that end its generation prompt, and conversations must begin with its BOS, if it writes one. The finding
    shows both side by side.

    ## Usual causes

    - A framework's config names another model's template.
    - Prompts are joined by hand, as in the Alpaca format, for a model that ships with a chat template.
    - The generation prompt ends in a space, which training merges into the reply's first word.

    ## How to fix it

    Train with the model's own template. If you mean to change the format, set `tokenizer.chat_template` to the new
    one before training, and save it with the model.

    ## What it leaves alone

    Plain text and completions with no role headers; a tokenizer with no template; markers that were named with
    `--role`; the words of a system prompt; reasoning that a generation prompt opens or that the template strips; the
    same newlines, split into other tokens.
    """
    return once_for_all_loaders(judge_scans(run, _judge, reads_ids=True))

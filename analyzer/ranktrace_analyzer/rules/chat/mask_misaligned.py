from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.events import LateAnswers
from ranktrace_analyzer.derived.loaders.epochs import events_of
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, detector, shows
from ranktrace_analyzer.derived.tokens.vocabulary import SPACE, SPECIAL
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.roles import ASSISTANT, ROLE_NAMES, TOOL, USER
from ranktrace_analyzer.findings.wording import count_of, join_words, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import (
    judge_scans,
    once_for_all_loaders,
    skipped,
    verified,
    without_labels,
    without_turns,
)

PROMPT_TRAINED = Sign()  # while another prompt, or a reply, is masked
PROMPT_AFTER_MASK = Sign()  # trained, while only the template before it is masked
LATE_START = Sign()
HEADER_TRAINED = Sign()  # of a reply, after a question that is masked
FILLED_IN = 0.9  # a loss that scores less than this share of what the batch selects is no next-token loss


def _next_edge(rows: Rows, positions: np.ndarray) -> np.ndarray:
    return rows.spans.take(rows.spans.searchsorted(positions, "right"), mode="clip")


@detector
def _late_starts(block: Block) -> Found:
    rows, turns, marks = block.rows, block.turns, block.rows.landmarks
    if not block.has_replies:
        return
    late = block.trained_replies[~rows.is_trained(turns.body[block.trained_replies])]
    words, ends = turns.words(late), turns.end[late]
    words = words[(words < ends) & ~rows.is_trained(words) & (rows.trained_between(words, ends) > 0)]
    begins = _next_edge(rows, words)
    # A masked reasoning block ends with a special token, and perhaps a space.
    after_block = marks.are(begins, SPECIAL) | marks.are(begins - 1, SPECIAL)
    after_block |= marks.are(begins - 2, SPECIAL) & marks.are(begins - 1, SPACE)
    after_block |= marks.are(begins - 3, SPECIAL) & marks.are(begins - 2, SPACE)
    yield Marks(LATE_START, words[~after_block], begins[~after_block])


@detector
def _trained_headers(block: Block) -> Found:
    rows, turns = block.rows, block.turns
    if block.has_replies and block.consumer.changes_tokens:
        own = block.trained_replies[block.trained_replies > 0]
        own = own[(turns.trained[own - 1] == 0) & rows.is_trained(turns.name_end[own] - 1)]
        yield Marks(HEADER_TRAINED, turns.header[own], turns.body[own])


@detector
def _trained_prompts(block: Block) -> Found:
    rows, turns, role = block.rows, block.turns, block.turns.role
    if not block.has_replies:
        return
    taught = np.flatnonzero(((role == USER) | (role == TOOL)) & (turns.trained > 0))
    has_labels = rows.labelled[turns.row]
    taught = taught[has_labels[taught]]
    if not len(taught):
        return
    # A masked header tells a masked turn from an image's placeholders at the start of a trained one.
    masked = np.flatnonzero(((role == USER) | (role == ASSISTANT)) & (turns.trained < turns.end - turns.body))
    from_header = ~rows.is_trained(turns.name_end[masked] - 1) & ~rows.is_trained(turns.body[masked])
    whole_reply = (role[masked] == ASSISTANT) & (turns.trained[masked] == 0) & turns.closed[masked]
    masked = masked[from_header | whole_reply]
    masked = masked[(turns.words(masked) < turns.end[masked]) & ~rows.is_trained(turns.words(masked))]
    partly = turns.segments_with(masked)[turns.segment[taught]]
    opening = ~rows.is_trained(rows.segment_start[turns.segment[taught]] + 1)
    for sign, chosen in ((PROMPT_TRAINED, taught[partly]), (PROMPT_AFTER_MASK, taught[~partly & opening])):
        first = np.where(rows.is_trained(turns.body[chosen]), turns.body[chosen], _next_edge(rows, turns.body[chosen]))
        yield Marks(sign, first, np.minimum(_next_edge(rows, first), turns.end[chosen]))


def _prompts(run: Run, scan: Scan) -> Iterator[Finding]:
    if not len(certain := scan.showing(PROMPT_TRAINED).where(~scan.lost_reply_header)):
        return
    # A mask that is off may stop short of the question in some rows. Alone, those would look deliberate.
    faulty = FaultyRows(run, scan, scan.showing(PROMPT_TRAINED, PROMPT_AFTER_MASK).where(~scan.lost_reply_header))
    tokens, targets = scan.counts.role_tokens, scan.counts.role_targets
    roles = {ROLE_NAMES[role]: role for role in (USER, TOOL) if targets[role]}
    shares = [f"{targets[role]:,} of {count_of(tokens[role], f'{name} token')}" for name, role in roles.items()]
    yield faulty.finding(
        f"in {faulty.subject()}, {join_words(list(roles))} text is trained, though other turns are masked",
        FaultyRows(run, scan, certain).excerpt("trained, though it is not a reply", PROMPT_TRAINED),
        severity="warning",
        notes=[f"{join_words(shares)} are trained"],
        help="mask every turn but the replies, by their places in the final tokens, after any padding is added",
        follows=("label-shift", "role-unknown"),
        kind="prompt",
    )


def _late(run: Run, scan: Scan) -> Iterator[Finding]:
    if faulty := FaultyRows(run, scan, scan.showing(LATE_START).where(~shows(PROMPT_TRAINED))):
        start, end = faulty.marked(LATE_START) or (0, 0)
        yield faulty.finding(
            f"in {faulty.subject()}, training starts after a reply has begun",
            faulty.excerpt(f"{count_of(end - start, 'token')} of the reply masked", LATE_START),
            severity="warning",
            help="measure the prompt as the row has it: with the same special tokens, and no trailing space",
            follows=("mask-misaligned",),
            kind="late",
        )


def _last_masked(rows: Rows) -> tuple[int, int]:
    return int(rows.spans[0]) - 1, int(rows.spans[0])


def _late_without_turns(run: Run, scan: Scan) -> Iterator[Finding]:
    for late in events_of(run, scan.loader, LateAnswers):
        places = [(late.rank, late.pass_id, batch, row) for batch, row in late.rows]
        examined = pl.DataFrame(places, dict.fromkeys(KEY[:4], pl.Int32), orient="row")
        if faulty := FaultyRows(run, scan, scan.kept.matching(examined, KEY[:4])):
            yield faulty.finding(
                f"in all {len(late.rows)} rows that were examined, training starts one token into the answer",
                faulty.excerpt("masked, though it follows the separator that ends every prompt", place=_last_masked),
                severity="warning",
                help="if the labels are shifted, shift their mask with them; else measure the prompt as the row has it",
                follows=("label-shift",),
                kind="late",
            )


def _fills_in(scan: Scan) -> bool:
    """Whether the step hides tokens from the model, and has a loss over the vocabulary on only some of the targets."""
    consumer = scan.consumer
    if not consumer.changes_tokens or consumer.causal or consumer.losses or not consumer.predicts_tokens:
        return False
    # Targets that were drawn at random cannot be found in the batch at all.
    scored = {(each.rank, each.pass_id, each.batch): each.scored for each in consumer.scorings}
    watched = pl.DataFrame(list(scored), dict.fromkeys(KEY[:3], pl.Int32), orient="row")
    selected = int(scan.kept.matching(watched, KEY[:3])["targets"].sum())
    return not scored or sum(scored.values()) < FILLED_IN * selected


def _headers(run: Run, scan: Scan) -> Iterator[Finding]:
    if (faulty := FaultyRows(run, scan, scan.showing(HEADER_TRAINED))) and _fills_in(scan):
        yield faulty.finding(
            f"in {faulty.subject()}, a model that fills in hidden tokens is trained on the reply's header",
            faulty.excerpt("the prompt will supply this, so it is never hidden at inference", HEADER_TRAINED),
            severity="warning",
            help="measure the prompt with `add_generation_prompt=True`",
            kind="header",
        )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    counts = scan.counts
    if not counts.turns and (late := list(_late_without_turns(run, scan))):
        yield from late
    elif not counts.turns:
        yield without_turns(scan)
    elif not scan.labelling.causal:
        yield without_labels(scan)
    elif findings := [*_prompts(run, scan), *_late(run, scan), *_headers(run, scan)]:
        yield from findings
    elif scan.consumer.changes_tokens:
        yield skipped(scan, "has tokens that the step changes before the model gets them, as in denoising")
    elif counts.trained_replies:
        replies = count_of(counts.trained_replies, "trained reply", "trained replies")
        prompts = percent(counts.role_targets[USER], counts.role_tokens[USER])
        yield verified(scan, f"the batches' labels follow the turns: {replies}, and {prompts} of user tokens")
    else:
        yield skipped(scan, "has no trained reply")


@rule
def mask_misaligned(run: Run) -> Iterator[Outcome]:
    """The loss mask does not line up with the turns.

    ## What it checks

    Where part of a conversation is masked, no user or tool text may be trained, and each trained reply must be
    trained from its first word. A model that fills in hidden tokens must not be trained on a reply's header.
    With no turns marked, it looks at the first 64 rows: their masked prompts must not all end in one separator (a
    colon, a newline or a special token) and then one word that varies.

    ## Usual causes

    - Only the first prompt of a chat with several turns is masked.
    - The prompt was measured with other special tokens than the row has, or counted from the left padding.
    - Tool results are treated as replies.
    - The mask is inverted.
    - The labels are shifted, and their mask is not.

    ## How to fix it

    Find each reply in the final tokens, as `return_assistant_tokens_mask=True` does, and mask everything else.

    ## What it leaves alone

    Loss on everything; loss on the last reply only; a header that is trained by next-token prediction; a masked
    reasoning block; left padding; a prompt that `prompt-truncated` reports.
    """
    return once_for_all_loaders(judge_scans(run, _judge, reads_ids=True, reads_labels=True))

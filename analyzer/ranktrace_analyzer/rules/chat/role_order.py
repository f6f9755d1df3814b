from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.rows import count_between
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, detector, shows
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.roles import ASSISTANT, ROLE_NAMES, TOOL, USER
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.chat import repeated_turns
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import judge_loader, skipped, verified, without_turns

USER_REPEATS, REPLY_REPEATS = Sign(), Sign()
UNCALLED_RESULT = Sign()


@detector
def _repeats(block: Block) -> Found:
    turns, marks, vocabulary, role = block.turns, block.rows.landmarks, block.rows.vocabulary, block.turns.role
    again = np.flatnonzero((role[1:] == role[:-1]) & (turns.segment[1:] == turns.segment[:-1])) + 1
    if not len(again):
        return
    # In a plain concatenation, BOS or an EOS that closes no turn lies between two conversations.
    between = (turns.body[again - 1], turns.header[again])
    is_one = count_between(marks.where_id(vocabulary.bos), *between) == 0
    if vocabulary.eos != vocabulary.terminator and vocabulary.has_special_headers:
        is_one &= count_between(marks.where_id(vocabulary.eos), *between) == 0
    calls = count_between(marks.where_id(vocabulary.call), turns.body[again - 1], turns.limit[again]) > 0
    calls |= np.pad(role, (0, 1))[again + 1] == TOOL
    for sign, chosen in ((USER_REPEATS, role[again] == USER), (REPLY_REPEATS, (role[again] == ASSISTANT) & ~calls)):
        yield Marks(sign, turns.header[again[is_one & chosen]], turns.name_end[again[is_one & chosen]])


@detector
def _uncalled_results(block: Block) -> Found:
    turns = block.turns
    results = np.flatnonzero(turns.role[1:] == TOOL) + 1
    results = results[(turns.role[results - 1] == USER) & (turns.segment[results - 1] == turns.segment[results])]
    yield Marks(UNCALLED_RESULT, turns.header[results], turns.name_end[results])


def _uncalled(faulty: FaultyRows) -> Finding:
    return faulty.finding(
        f"{faulty.subject('has', 'have')} a tool's result with no call before it",
        faulty.excerpt("this follows the user's turn", UNCALLED_RESULT),
        severity="warning",
        help="keep the assistant's turn that makes the call: a filter on empty content removes it",
        follows=("role-overwritten",),
    )


def _repeating(scan: Scan, faulty: FaultyRows, signs: list[Sign]) -> Finding:
    roles = [role for role, sign in zip(("user", "assistant"), signs) if scan.has(sign)]
    start, _ = faulty.marked(*signs) or (0, 0)
    turns = Turns(faulty.witness_rows)
    at = int(turns.header.searchsorted(start))
    return faulty.finding(
        f"{faulty.subject('has', 'have')} two {' or '.join(roles)} turns in a row",
        faulty.excerpt(f"turn {at} repeats {ROLE_NAMES[turns.role[at]]}", *signs),
        severity="error" if scan.vocabulary.has_special_headers else "warning",  # plain ones may be quoted
        help=repeated_turns.ADVICE,
        follows=("role-overwritten",),
    )


def _unanswered(faulty: FaultyRows) -> Finding:
    follows: tuple[str, ...] = ("role-overwritten", "role-unknown", "pack-boundary")
    if faulty.all_show(shapes.NO_TARGET, shapes.NO_TARGET_AT_EDGE):  # these report the same samples, and say why
        follows += ("masked-labels", "identical-pair")
    return faulty.finding(
        f"{faulty.subject('has', 'have')} a conversation with no reply",
        faulty.excerpt("it ends here", shapes.NO_REPLY),
        severity="warning",
        help="drop conversations with no assistant turn, or add the reply",
        follows=follows,
    )


def _in_tokens(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not scan.counts.turns:
        yield without_turns(scan)
        return
    # Where chunks have no boundaries, a greeting may follow the last reply of another conversation.
    signs = [USER_REPEATS] if scan.chunked and not scan.counts.packs else [USER_REPEATS, REPLY_REPEATS]
    if repeating := FaultyRows(run, scan, scan.showing(*signs)):
        yield _repeating(scan, repeating, signs)
    if uncalled := FaultyRows(run, scan, scan.showing(UNCALLED_RESULT)):
        yield _uncalled(uncalled)
    silent = FaultyRows(
        run,
        scan,
        scan.showing(shapes.NO_REPLY).where(~scan.at_limit, ~scan.lost_reply_header, ~shows(*signs, shapes.OVERFLOW)),
    )
    if silent and scan.labelling.causal and not scan.prompts_only:
        yield _unanswered(silent)
    elif repeating or uncalled:
        return
    elif scan.has(REPLY_REPEATS):
        yield skipped(scan, "has two replies in a row, in chunks that do not show where a conversation begins")
    elif scan.has(shapes.UNKNOWN_ROLE):
        yield skipped(scan, "has roles that the template does not know")
    else:
        read = scan.kept.total((pl.col("roles") != 0) | shows(shapes.PACKED))
        turns = count_of(scan.counts.turns, "turn")
        yield verified(scan, f"no user or assistant turn repeats among {turns} of {how_many(run, scan)}", read)


def _in_loader(run: Run, loader: Loader) -> list[Outcome]:
    scan = scan_of(run, loader)
    # Tokens have the last word, because a template may merge turns.
    if (scan is None or not scan.counts.turns) and (fetched := list(repeated_turns.in_samples(run, loader))):
        return fetched
    return list(judge_loader(run, loader, _in_tokens, reads_ids=True, reads_labels=False))


@rule
def role_order(run: Run) -> Iterator[Outcome]:
    """A user or assistant turn repeats, a tool's result has no call, or a conversation has no reply.

    ## What it checks

    The turns of every sample, as the chat template or `record --role` marks them in its tokens. Where tokens show no
    turns, it reads the conversations that the dataset returned. It also reads those in the frames of a failure, and
    those given to `ranktrace.records`. Turns are counted from 0.

    ## Usual causes

    - The data holds two messages in a row from one speaker.
    - A filter removed one turn of a conversation.
    - A conversation was saved before its reply.

    ## How to fix it

    Merge the repeated turns, or drop the conversation. To list every bad record at once, also those that training
    never reached, call `ranktrace.records("train", records, id="id")`.

    ## What it leaves alone

    Tool calls and their results; several system turns; an opening greeting; rows that truncation or packing cut; the
    next sample in a pack; roles that `role-unknown` reports.
    """
    outcomes: list[Outcome] = list(repeated_turns.in_failed_fetches(run))
    for loader in used_loaders(run):
        outcomes += _in_loader(run, loader)
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    for outcome in repeated_turns.in_records(run):
        if findings and isinstance(outcome, Finding):  # the same records, and perhaps more
            findings[0].notes += [outcome.message, *outcome.notes]
        else:
            outcomes.append(outcome)
    if not any(isinstance(outcome, Finding) for outcome in outcomes):
        outcomes += repeated_turns.in_failing_frames(run)
    has_fault = any(isinstance(outcome, Finding) for outcome in outcomes)
    yield from (outcome for outcome in outcomes if not (has_fault and isinstance(outcome, Verified)))

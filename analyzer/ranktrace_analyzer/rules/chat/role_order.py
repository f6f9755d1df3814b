from collections.abc import Iterator

from ranktrace_analyzer.derived.loaders.epochs import used_loaders
from ranktrace_analyzer.derived.tokens.roles import ROLE_NAMES
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.chat import repeated_turns as repeats
from ranktrace_analyzer.rules.tokens.faulty_rows import (
    NO_ROLES,
    Offenders,
    how_many,
    of_loader,
    readable,
    skipped,
    unread,
)


def _in_tokens(run: Run, scan: Scan) -> Iterator[Outcome]:
    # Where chunks have no boundaries, a greeting may follow the last reply of another conversation.
    signs = [Sign.USER_REPEATS] + [Sign.REPLY_REPEATS] * (not scan.chunked or scan.sums["packs"] > 0)
    repeating = Offenders(run, scan, scan.showing(*signs))
    if repeating:
        roles = [role for role, each in zip(("user", "assistant"), signs) if len(scan.showing(each))]
        start, _ = repeating.marked(*signs) or (0, 0)
        turns = Turns(repeating.witness_rows)
        at = int(turns.header.searchsorted(start))
        yield repeating.finding(
            f"{repeating.subject('has', 'have')} two {' or '.join(roles)} turns in a row",
            repeating.excerpt(f"turn {at} repeats {ROLE_NAMES[turns.role[at]]}", *signs),
            severity="error" if scan.vocabulary.has_special_headers else "warning",  # plain ones may be quoted
            help=repeats.ADVICE,
            follows=("role-overwritten",),
        )
    silent = Offenders(run, scan, scan.showing(Sign.NO_REPLY).filter(~scan.capped, ~shows(*signs, Sign.OVERFLOW)))
    if silent and scan.labelling.causal and not scan.prompts_only:
        # With no target either, masked-labels reports the same samples and says why.
        is_masked = silent.all_show(Sign.NO_TARGET, Sign.NO_TARGET_AT_EDGE)
        yield silent.finding(
            f"{silent.subject('has', 'have')} a conversation with no reply",
            silent.excerpt("it ends here", Sign.NO_REPLY),
            severity="warning",
            help="drop conversations with no assistant turn, or add the reply",
            follows=(
                "role-overwritten",
                "role-unknown",
                "pack-boundary",
                *["masked-labels", "identical-pair"] * is_masked,
            ),
        )
    elif not repeating and len(scan.showing(Sign.UNKNOWN_ROLE)) < len(scan.rows):
        turns_read = count_of(scan.sums["turns"], "turn")
        yield Verified(f"user and assistant take turns in {how_many(run, scan)} ({turns_read}){of_loader(run, scan)}")
    elif not repeating:
        yield skipped(scan, "has roles that the template does not know in every sample")


@rule
def role_order(run: Run) -> Iterator[Outcome]:
    """A user or assistant turn repeats, or a conversation has no reply.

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
    outcomes: list[Outcome] = [*repeats.in_failed_fetches(run), *(unread(run) if scans(run) else ())]
    by_loader = {scan.loader: scan for scan in readable(run)}
    for loader in used_loaders(run):
        scan = by_loader.get(loader)
        # Tokens have the last word, because a template may merge turns.
        own = list(_in_tokens(run, scan) if scan and scan.sums["turns"] else repeats.in_samples(run, loader))
        outcomes += [skipped(scan, NO_ROLES)] if scan and not own else own
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    for outcome in repeats.in_records(run):
        if findings and isinstance(outcome, Finding):  # the same records, and perhaps more
            findings[0].notes += [outcome.message, *outcome.notes]
        else:
            outcomes.append(outcome)
    if not any(isinstance(outcome, Finding) for outcome in outcomes):
        outcomes += repeats.in_failing_frames(run)
    failed = any(isinstance(outcome, Finding) for outcome in outcomes)
    yield from (outcome for outcome in outcomes if not (failed and isinstance(outcome, Verified)))
    if not outcomes:
        yield Skipped("no conversation was seen in a batch, a sample or `ranktrace.records`")

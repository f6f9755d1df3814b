from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of, join_words, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import (
    NO_ROLES,
    Offenders,
    of_loader,
    once_for_all_loaders,
    readable,
    skipped,
    unread,
)


def _prompts(run: Run, scan: Scan) -> Iterator[Finding]:
    if not len(certain := scan.showing(Sign.PROMPT_TRAINED)):
        return
    # A mask that is off may stop short of the question in some rows. Alone, those would look deliberate.
    offenders = Offenders(run, scan, scan.showing(Sign.PROMPT_TRAINED, Sign.PROMPT_AFTER_MASK))
    roles = [role for role in ("user", "tool") if scan.sums[f"{role} trained"]]
    counts = [
        f"{scan.sums[f'{role} trained']:,} of {count_of(scan.sums[f'{role} tokens'], f'{role} token')}"
        for role in roles
    ]
    yield offenders.finding(
        f"in {offenders.subject()}, {join_words(roles)} text is trained, though other turns are masked",
        Offenders(run, scan, certain).excerpt("trained, though it is not a reply", Sign.PROMPT_TRAINED),
        severity="warning",
        notes=[f"{join_words(counts)} are trained"],
        help="mask every turn but the replies, by their places in the final tokens, after any padding is added",
        follows=("label-shift", "role-unknown"),
    )


def _late(run: Run, scan: Scan) -> Iterator[Finding]:
    if offenders := Offenders(run, scan, scan.showing(Sign.LATE_START).filter(~shows(Sign.PROMPT_TRAINED))):
        start, end = offenders.marked(Sign.LATE_START) or (0, 0)
        yield offenders.finding(
            f"in {offenders.subject()}, training starts after a reply has begun",
            offenders.excerpt(
                f"{count_of(end - start, 'token')} of the reply masked",
                Sign.LATE_START,
            ),
            severity="warning",
            help="measure the prompt as the row has it: with the same special tokens, and no trailing space",
            follows=("mask-misaligned",),
        )


@rule
@once_for_all_loaders
def mask_misaligned(run: Run) -> Iterator[Outcome]:
    """The loss mask does not line up with the turns.

    ## What it checks

    Where part of a conversation is masked, no user or tool text may be trained, and each trained reply must be
    trained from its first word.

    ## Usual causes

    - Only the first prompt of a chat with several turns is masked.
    - The prompt was measured with other special tokens than the row has, or counted from the left padding.
    - Tool results are treated as replies.
    - The mask is inverted.

    ## How to fix it

    Find each reply in the final tokens, as `return_assistant_tokens_mask=True` does, and mask everything else.

    ## What it leaves alone

    Loss on everything; loss on the last reply only; a trained header; a masked reasoning block; left padding.
    """
    yield from unread(run)
    for scan in readable(run):
        if not scan.sums["turns"]:
            yield skipped(scan, NO_ROLES)
        elif not scan.labelling.causal:
            yield skipped(scan, "has no labels or loss mask for next-token prediction")
        elif findings := [*_prompts(run, scan), *_late(run, scan)]:
            yield from findings
        elif scan.sums["trained replies"]:
            replies = count_of(scan.sums["trained replies"], "trained reply", "trained replies")
            prompts = percent(scan.sums["user trained"], scan.sums["user tokens"])
            yield Verified(f"masks follow the turns: {replies}, {prompts} of user tokens trained{of_loader(run, scan)}")
        else:
            yield skipped(scan, "has no trained reply")

from collections.abc import Iterator

import polars as pl

from ranktrace.format.tables import CHOSEN
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.towers import pairs_in, place_of_pair, towers_of
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Outcome, Skipped
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, verified
from ranktrace_analyzer.rules.tokens.tied_scores import tied_scores


def _equal_towers(equal: FaultyRows, towers: set[str]) -> Finding:
    is_positive = "positive" in towers
    finding = equal.finding(
        f"in {equal.subject()}, the {'positive' if is_positive else 'second text'} is the same tokens as the first",
        equal.excerpt("the other text is the same up to its end"),
        notes=["only dropout can tell the two apart, as unsupervised SimCSE intends"],
        help="if they are meant to be two texts, see whether one column was copied into both",
    )
    finding.severity = "warning" if is_positive else "note"
    return finding


def _by_tokens(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not scan.labelling.pairs:
        yield inapplicable(scan, "has no fields that are named as the two sides of a pair")
        return
    place, pairs = place_of_pair(scan), pairs_in(scan)
    is_equal = pl.col("digest") == pl.col("digest_right")
    if not run.has_values:
        yield Skipped(NEEDS_VALUES, scan.loader.name)
        return
    equal = FaultyRows(run, scan, pairs.filter(is_equal))
    if towers := towers_of(run, scan.loader):
        yield (
            _equal_towers(equal, towers)
            if equal
            else verified(scan, f"the two texts differ in all {how_many(run, scan)}", 2 * len(pairs))
        )
        return
    if equal:
        are_longest = equal.all_meet(pl.col("length") == scan.longest)
        is_cut = are_longest and (scan.piles_up or equal.all_meet(scan.truncated))
        why = f": both are cut at {count_of(scan.longest, 'token')}, before they differ" if is_cut else ""
        yield equal.finding(
            f"in {equal.subject()}, chosen and rejected are the same tokens{why}",
            equal.excerpt("the rejected side is the same up to its end"),
            notes=["such a pair has a constant loss and no gradient"],
            help="raise the length limit, or cut the prompt"
            if is_cut
            else "drop these pairs, or mend how they are made",
        )
    bare = pairs.filter(~is_equal, (pl.col("targets") == 0) | (pl.col("targets_right") == 0)).select(place)
    if faulty := FaultyRows(run, scan, scan.kept.filter(targets=0).join(bare, place, "semi", maintain_order="left")):
        side = "chosen" if faulty.witness["side"][0] == CHOSEN else "rejected"
        yield faulty.finding(
            f"in {faulty.subject()}, one side of the pair has no target",
            faulty.excerpt(f"nothing of the {side} side is scored", shapes.NO_TARGET),
            help="drop pairs with an empty reply, and leave room for the reply under the length limit",
        )
    elif not equal:
        scored = ", and both have targets" if scan.counts.labelled_rows else ""
        yield verified(scan, f"chosen and rejected differ in all {how_many(run, scan)}{scored}", 2 * len(pairs))


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    outcomes = list(_by_tokens(run, scan))
    if not any(isinstance(outcome, Finding) for outcome in outcomes):
        outcomes = [*tied_scores(run, scan)] or outcomes
    yield from outcomes


@rule
def identical_pair(run: Run) -> Iterator[Outcome]:
    """The chosen and rejected sides of a preference pair are equal, or one has no target.

    ## What it checks

    The tokens of both sides as the model gets them, whether they come in fields of their own or stacked in one. It also
    compares two texts that a model encodes apart: equal ones are a warning if the second is named as the positive, and
    otherwise a note. Whatever the fields are called, it warns if every loss is that of a tie, ln 2, and the gradient
    norms that the job computes are zero.

    ## Usual causes

    - Truncation cuts both sides before they differ.
    - The data holds ties, or one field was copied into both.
    - A reply is empty, or is cut off whole.
    - A reward model takes its score before the first pad token, and that token also ends the question.

    ## How to fix it

    Raise the length limit or cut the prompt, and drop pairs that are equal or empty. Give a reward model a pad token of
    its own.

    ## What it leaves alone

    Sides that share a long prefix and differ in one token; DPO's first steps, which have a loss of ln 2 and a gradient.
    """
    return judge_scans(run, _judge)

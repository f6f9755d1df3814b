from collections.abc import Iterator

import polars as pl

from ranktrace.format.tables import CHOSEN, REJECTED
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Outcome, Skipped
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, verified


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not scan.labelling.pairs:
        yield inapplicable(scan, "has no fields that are named as the two sides of a pair")
        return
    chosen, rejected = (scan.rows.filter(side=side) for side in (CHOSEN, REJECTED))
    # Where slots are unknown, the sides are two fields whose rows match.
    place = [*KEY[:3], "row" if scan.counts.unplaced_rows else "slot"]
    pairs = chosen.join(rejected.select(*place, "digest", "targets"), place, maintain_order="left")
    is_equal = pl.col("digest") == pl.col("digest_right")
    if not run.has_values:
        yield Skipped(NEEDS_VALUES, scan.loader.name)
        return
    if equal := FaultyRows(run, scan, pairs.filter(is_equal)):
        are_longest = (equal.rows["length"] == scan.longest).all()
        is_cut = are_longest and (scan.piles_up or equal.rows.select(scan.truncated.all()).item())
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
    if faulty := FaultyRows(run, scan, scan.rows.filter(targets=0).join(bare, place, "semi", maintain_order="left")):
        side = "chosen" if faulty.witness["side"][0] == CHOSEN else "rejected"
        yield faulty.finding(
            f"in {faulty.subject()}, one side of the pair has no target",
            faulty.excerpt(f"nothing of the {side} side is scored", shapes.NO_TARGET),
            help="drop pairs with an empty reply, and leave room for the reply under the length limit",
        )
    elif not equal:
        scored = ", and both have targets" if scan.counts.labelled_rows else ""
        yield verified(scan, f"chosen and rejected differ in all {how_many(run, scan)}{scored}", 2 * len(pairs))


@rule
def identical_pair(run: Run) -> Iterator[Outcome]:
    """The chosen and rejected sides of a preference pair are equal, or one has no target.

    ## What it checks

    The tokens of both sides as the model gets them, whether they come in fields of their own or stacked in one.

    ## Usual causes

    - Truncation cuts both sides before they differ.
    - The data holds ties, or one field was copied into both.
    - A reply is empty, or is cut off whole.

    ## How to fix it

    Raise the length limit or cut the prompt, and drop pairs that are equal or empty.

    ## What it leaves alone

    Sides that share a long prefix and differ in one token.
    """
    return judge_scans(run, _judge)

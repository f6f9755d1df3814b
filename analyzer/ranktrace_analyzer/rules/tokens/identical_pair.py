from collections.abc import Iterator

import polars as pl

from ranktrace.format.tables import CHOSEN, REJECTED
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import Offenders, how_many, of_loader


def _check(run: Run, scan: Scan) -> Iterator[Outcome]:
    chosen, rejected = (scan.rows.filter(side=side) for side in (CHOSEN, REJECTED))
    # Where slots are unknown, the sides are two fields whose rows match.
    place = [*KEY[:3], "row" if scan.sums["unplaced"] else "slot"]
    pairs = chosen.join(rejected.select(*place, "digest", "targets"), place, maintain_order="left")
    is_equal = pl.col("digest") == pl.col("digest_right")
    equal = Offenders(run, scan, pairs.filter(is_equal))
    if equal:
        cut = scan.rows_at_cap > 1 and (equal.rows["length"] == scan.cap).all()
        yield equal.finding(
            f"in {equal.subject()}, chosen and rejected are the same tokens"
            + f": both are cut at {count_of(scan.cap, 'token')}, before they differ" * cut,
            equal.excerpt("the rejected side is the same up to its end"),
            notes=["such a pair has a constant loss and no gradient"],
            help="raise the length limit, or cut the prompt" if cut else "drop these pairs, or mend how they are made",
        )
    bare = pairs.filter(~is_equal, (pl.col("targets") == 0) | (pl.col("targets_right") == 0)).select(place)
    if offenders := Offenders(run, scan, scan.rows.filter(targets=0).join(bare, place, "semi", maintain_order="left")):
        side = "chosen" if offenders.witness["side"][0] == CHOSEN else "rejected"
        yield offenders.finding(
            f"in {offenders.subject()}, one side of the pair has no target",
            offenders.excerpt(f"nothing of the {side} side is scored", Sign.REPLY_MISSED, Sign.NO_TARGET),
            help="drop pairs with an empty reply, and leave room for the reply under the length limit",
        )
    elif not equal and len(pairs):
        scored = ", and both have targets" * (scan.sums["labelled rows"] > 0)
        yield Verified(f"chosen and rejected differ in all {how_many(run, scan)}{scored}{of_loader(run, scan)}")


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
    paired = [scan for scan in scans(run) if scan.labelling.pairs]
    for scan in paired:
        yield from _check(run, scan)
    if not paired:
        yield Skipped("no batch holds chosen and rejected tokens")

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.tokens.revisits import revisits
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, skipped, verified

UNLIKELY_BITS = 12  # chance would make so many samples grow, and so few shrink, once in 2**12 runs
FEWEST_EVEN = 3  # samples that grow by one amount, where no other changes


def _is_one_sided(grown: int, shrunk: int) -> bool:
    """Chernoff's bound for a fair coin. It is exact where none shrinks."""
    changed = grown + shrunk
    bits = changed + sum(count * math.log2(count / changed) for count in (grown, shrunk) if count)
    return grown > shrunk and bits >= UNLIKELY_BITS


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    # An edit in place stays inside one process, so only visits by one rank are compared.
    growth = pl.col("length") - pl.col("length_before")
    changed = pl.col("digest") != pl.col("digest_before")
    compared, shrunk, altered, parts = 0, 0, 0, []
    for pairs in revisits(run, scan, "rank", "side"):
        compared += len(pairs)
        shrunk += pairs.select((growth < 0).sum()).item()
        altered += pairs.select(((growth == 0) & changed & (pl.col("length") < scan.longest)).sum()).item()
        # A length limit that rises during training lengthens just the samples that were at it.
        was_longest = pl.col("length_before") == pl.col("length_before").max().over("epoch_before")
        parts.append(pairs.select(*KEY, "length", "length_before", was_longest=was_longest).filter(growth > 0))
    if not compared:
        if len(scan.loader.epochs) == 1:
            yield inapplicable(scan, "was read once, and gave no rank a sample twice")
        else:
            yield skipped(scan, "was not seen to give a rank the same indexed sample twice")
        return
    grown = pl.concat(parts)
    steps = grown.select(growth).to_series().to_numpy()
    is_even = len(steps) >= FEWEST_EVEN and np.ptp(steps) == 0
    if len(steps) and grown["was_longest"].all() and (steps > 2).any():
        yield skipped(scan, "lengthens only its longest samples, as a rising length limit does")
    elif (is_even and not shrunk and not altered) or _is_one_sided(len(steps), shrunk):
        faulty = FaultyRows(run, scan, grown)
        now, before = faulty.witness.select("length", "length_before").row(0)
        by = f" by {count_of(int(steps[0]), 'token')}" if is_even else ""
        yield faulty.finding(
            f"{faulty.subject('grows', 'grow')}{by} from one visit to the next",
            faulty.excerpt(f"{now:,} tokens, where its last visit had {before:,}"),
            severity="error" if is_even else "warning",
            notes=[
                f"{f'only {shrunk:,} of the visits are' if shrunk else 'no visit is'} shorter, so this is not chance"
            ],
            help="in __getitem__ and the collator, copy before editing: use `ids + [eos]`, not `append` or `+=`",
            follows=("role-overwritten",),
        )
    elif len(steps) and not shrunk:
        yield skipped(scan, f"has {count_of(len(steps), 'visit')} on which a sample grew, too few to tell from chance")
    else:
        how = (
            f"{len(steps):,} are longer than the last and {shrunk:,} shorter"
            if len(steps)
            else "none is longer than the last"
        )
        yield verified(scan, f"of {count_of(compared, 'repeated visit')} to a sample, {how}", compared)


@rule
def sample_mutated(run: Run) -> Iterator[Outcome]:
    """Samples grow each time that they are read.

    ## What it checks

    The length of each sample against its last visit by the same rank. It fires when several samples grow by one
    amount and no other changes, or when more grow and fewer shrink than chance would explain.

    ## Usual causes

    - `__getitem__` or the collator appends EOS to the stored list with `append` or `+=`.
    - An instruction is put before the stored text on every read.

    ## How to fix it

    Copy the record before editing it.

    ## What it leaves alone

    Random insertion, dropout, masking and cropping; a length limit that rises during training.
    """
    return judge_scans(run, _judge)

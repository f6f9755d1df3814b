from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.tokens.revisits import revisits
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.findings.outcomes import Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import Offenders, no_tokens, of_loader, skipped

_UNLIKELY = 12  # so many samples that all grow, and none that shrinks, are not chance


def _check(run: Run, scan: Scan) -> Iterator[Outcome]:
    # An edit in place stays inside one process, so only visits by one rank are compared.
    growth = pl.col("length") - pl.col("length_before")
    changed = pl.col("digest") != pl.col("digest_before")
    compared, shrunk, altered, parts = 0, 0, 0, []
    for pairs in revisits(run, scan, "rank", "side"):
        compared += len(pairs)
        shrunk += pairs.select((growth < 0).sum()).item()
        altered += pairs.select(((growth == 0) & changed & (pl.col("length") < scan.cap)).sum()).item()
        # A length limit that rises during training lengthens just the samples that were at it.
        was_longest = pl.col("length_before") == pl.col("length_before").max().over("epoch_before")
        kept = pairs.select(*KEY, "length", "length_before", was_longest=was_longest).filter(growth > 0)
        parts.append(kept.clear() if shrunk else kept)
    if not compared:
        yield skipped(scan, "gave no rank the same sample twice; record two epochs")
        return
    grown = pl.concat(parts)
    steps = grown.select(growth).to_series().to_numpy()
    is_even = len(steps) > 2 and np.ptp(steps) == 0 and not altered
    is_curriculum = grown["was_longest"].all() and (steps > 2).any()
    if not shrunk and not is_curriculum and (is_even or len(steps) >= _UNLIKELY):
        offenders = Offenders(run, scan, grown)
        now, before = offenders.witness.select("length", "length_before").row(0)
        by = f" by {count_of(int(steps[0]), 'token')}" if np.ptp(steps) == 0 else ""
        yield offenders.finding(
            f"{offenders.subject('grows', 'grow')}{by} from one visit to the next",
            offenders.excerpt(f"{now:,} tokens, where its last visit had {before:,}"),
            severity="error" if by else "warning",
            notes=["no sample shrinks, so this is not augmentation"],
            help="in __getitem__ and the collator, copy before editing: use `ids + [eos]`, not `append` or `+=`",
            follows=("role-overwritten",),
        )
    else:
        yield Verified(f"samples do not keep growing over {count_of(compared, 'repeated visit')}{of_loader(run, scan)}")


@rule
def sample_mutated(run: Run) -> Iterator[Outcome]:
    """Samples grow each time that they are read.

    ## What it checks

    The length of each sample against its last visit by the same rank. It fires when several samples grow and no
    other changes: by the same amount, or too often for chance.

    ## Usual causes

    - `__getitem__` or the collator appends EOS to the stored list with `append` or `+=`.
    - An instruction is put before the stored text on every read.

    ## How to fix it

    Copy the record before editing it.

    ## What it leaves alone

    Random insertion, dropout, masking and cropping; a length limit that rises during training.
    """
    yield from no_tokens(run)
    for scan in scans(run):
        yield from _check(run, scan)

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from ranktrace.format.events import Edited, Growth
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass, events_of, used_loaders
from ranktrace_analyzer.derived.samples.deliveries import delivered, place_of
from ranktrace_analyzer.derived.tokens.revisits import in_order, pair_up, visits
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_loader, skipped, verified

UNLIKELY_BITS = 12  # chance would make so many samples grow, and so few shrink, once in 2**12 runs
FEWEST_EVEN = 3  # samples that grow by one amount, where no other changes
_GROWTH = pl.col("length") - pl.col("length_before")
_COPY = "in __getitem__ and the collator, copy before editing: use `ids + [eos]`, not `append` or `+=`"


def _is_one_sided(grown: int, shrunk: int) -> bool:
    """Chernoff's bound for a fair coin. It is exact where none shrinks."""
    changed = grown + shrunk
    bits = changed + sum(count * math.log2(count / changed) for count in (grown, shrunk) if count)
    return grown > shrunk and bits >= UNLIKELY_BITS


def _grown_without_indices(run: Run, scan: Scan, growth: Growth) -> Finding:
    places = pl.DataFrame(growth.rows, dict.fromkeys(("batch", "row"), pl.Int32), orient="row")
    rows = scan.kept.filter(rank=growth.rank, pass_id=growth.pass_id).join(places, ["batch", "row"], "semi")
    faulty = FaultyRows(run, scan, rows)
    finding = faulty.finding(
        f"{count_of(growth.count, 'sample')} grow by {count_of(growth.tokens, 'token')} from one visit to the next",
        faulty.excerpt("an earlier row was this one, with the repeated tokens once less"),
        severity="warning",
        help=_COPY,
    )
    return dataclasses.replace(finding, count=growth.count)


def _edited_in_place(run: Run, loader: Loader, edits: list[Edited]) -> Finding:
    first = edits[0]
    epoch = epoch_of_pass(run)[first.rank, first.pass_id]
    own = delivered(run, epoch, [first.rank]).filter(batch=first.batch)
    if first.slot is None:
        message = "the batch is the dataset's own tensor, and what is done to it in place piles up from visit to visit"
        advice = "clone the batch before the step edits it, or edit it out of place"
    else:
        message = "fetching a sample edits the dataset's own values in place, and the edits pile up from visit to visit"
        own, advice = (
            own.filter(slot=first.slot),
            "in __getitem__ and its transforms, copy what is stored before editing it",
        )
    return Finding(
        message,
        severity="warning",
        ranks=[edit.rank for edit in edits],
        dataset=loader.name,
        samples=own["sample"],
        where=place_of(run, epoch, first.rank, first.batch),
        notes=[f"only the first few samples are watched{f'; here it is `{first.field}`' if first.field else ''}"],
        help=advice,
    )


class _Changes(NamedTuple):
    """Of the lengths from one visit to the next."""

    compared: int
    shrunk: int
    altered: int  # the length stayed, below any limit, and the tokens did not
    growths: pl.DataFrame  # by `epoch_before`: how many `grew`, by the `least` and the `most`, and from what lengths


def _pairs(rows: pl.DataFrame) -> pl.DataFrame:
    """An edit in place stays inside one process, so only visits by one rank are compared."""
    return pair_up(rows, "rank", "side")


def _changes(rows: pl.DataFrame, longest: int) -> _Changes:
    pairs, grew = _pairs(rows), _GROWTH > 0
    is_altered = (_GROWTH == 0) & (pl.col("digest") != pl.col("digest_before")) & (pl.col("length") < longest)
    growths = pairs.group_by("epoch_before").agg(
        grew=grew.cast(pl.Int64).sum(),
        least=_GROWTH.filter(grew).min(),
        most=_GROWTH.filter(grew).max(),
        shortest_that_grew=pl.col("length_before").filter(grew).min(),
        longest=pl.col("length_before").max(),
    )
    shrunk, altered = pairs.select(shrunk=(_GROWTH < 0).sum(), altered=is_altered.sum()).row(0)
    return _Changes(len(pairs), shrunk, altered, growths)


def _grown(rows: pl.DataFrame) -> pl.DataFrame:
    return _pairs(rows).filter(_GROWTH > 0).select(*KEY, "identity", "length", "length_before")


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    if growths := events_of(run, scan.loader, Growth):
        yield _grown_without_indices(run, scan, growths[0])
        return
    rows, longest = visits(run, scan.loader, scan.kept), scan.longest
    parts = [] if rows is None else rows.map(lambda own: _changes(own, longest))
    compared = sum(part.compared for part in parts)
    if rows is None or not compared:
        if len(scan.loader.epochs) == 1:
            yield inapplicable(scan, "was read once, and gave no rank a sample twice")
        else:
            yield skipped(scan, "was not seen to give a rank the same indexed sample twice")
        return
    shrunk, altered = sum(part.shrunk for part in parts), sum(part.altered for part in parts)
    by_epoch = pl.concat(part.growths for part in parts)
    grew, least, most = by_epoch.select(pl.sum("grew"), pl.min("least"), pl.max("most")).row(0)
    is_even = grew >= FEWEST_EVEN and least == most
    # A length limit that rises during training lengthens just the samples that were at it.
    were_longest = by_epoch.select(
        (pl.col("shortest_that_grew") == pl.max("longest").over("epoch_before")).all()
    ).item()
    if grew and were_longest and most > 2:
        yield skipped(scan, "lengthens only its longest samples, as a rising length limit does")
    elif (is_even and not shrunk and not altered) or _is_one_sided(grew, shrunk):
        faulty = FaultyRows(run, scan, in_order(rows.map(_grown)))
        now, before = faulty.witness.select("length", "length_before").row(0)
        by = f" by {count_of(most, 'token')}" if is_even else ""
        yield faulty.finding(
            f"{faulty.subject('grows', 'grow')}{by} from one visit to the next",
            faulty.excerpt(f"{now:,} tokens, where its last visit had {before:,}"),
            severity="error" if is_even else "warning",
            notes=[
                f"{f'only {shrunk:,} of the visits are' if shrunk else 'no visit is'} shorter, so this is not chance"
            ],
            help=_COPY,
            follows=("role-overwritten",),
        )
    elif grew and not shrunk:
        yield skipped(scan, f"has {count_of(grew, 'visit')} on which a sample grew, too few to tell from chance")
    else:
        how = f"{grew:,} are longer than the last and {shrunk:,} shorter" if grew else "none is longer than the last"
        yield verified(scan, f"of {count_of(compared, 'repeated visit')} to a sample, {how}", compared)


@rule
def sample_mutated(run: Run) -> Iterator[Outcome]:
    """Samples grow, or are edited in place, each time that they are read.

    ## What it checks

    The length of each sample against its last visit by the same rank. It fires when several samples grow by one
    amount and no other changes, or when more grow and fewer shrink than chance would explain. In a stream, or a
    loop with no loader, it fires when most rows are earlier rows with the same few tokens once more at one end.

    The first 32 samples and batches of a loader are also watched for a stored tensor that is edited in place, and
    has other values at each visit. So are the numpy arrays and short lists of numbers that a dataset keeps in a list
    or an array by index, such as boxes, even if it returns copies of them.

    ## Usual causes

    - `__getitem__` or the collator appends EOS to the stored list with `append` or `+=`.
    - An instruction is put before the stored text on every read.
    - An augmentation shifts stored boxes with `+=`.
    - A transform, or the step, adds noise to or masks a tensor that the dataset still holds.

    ## How to fix it

    Copy the record before editing it.

    ## What it leaves alone

    Random insertion, dropout, masking and cropping; a length limit that rises during training; a buffer that is
    filled afresh for each batch; an edit that changes nothing the second time, or only the order of values.
    """
    for loader in used_loaders(run):
        if edits := events_of(run, loader, Edited):
            yield _edited_in_place(run, loader, edits)
        else:
            yield from judge_loader(run, loader, _judge, reads_ids=False, reads_labels=False)

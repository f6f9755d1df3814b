from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from ranktrace_analyzer.derived.ranks.failures import failures_of
from ranktrace_analyzer.derived.results.columns import results
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.scope import Traced, by_cause, held, is_another_ranks_share, scope
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import agree, count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window_steps import stops_early
from ranktrace_analyzer.rules.results import describing
from ranktrace_analyzer.rules.rule import judges_evaluation, rule, tells_of_values


@tells_of_values
@judges_evaluation
@rule
def result_missing(run: Run) -> Iterator[Outcome]:
    """Final results lack samples that were evaluated.

    ## What it checks

    Each row of what the job saved, returned or scored is traced to the sample that it was computed from. Every
    evaluated sample must have a row, in one result or in the files that the ranks save from one line.

    ## Usual causes

    - Rank 0 saves its own predictions, and nothing gathers the others.
    - The gather runs in a group that holds only some ranks, such as those of one node.
    - Rows are merged under a counter of each rank, so one rank's overwrite another's.
    - The gathered rows are cut too short, or cut while padding is still in their middle.

    ## How to fix it

    Gather from every data-parallel rank before saving, or let each rank save its own file. Drop padding by sample id,
    not by position.

    ## What it leaves alone

    One file a rank, previews and other excerpts, and samples that the loader never delivered, which `dropped-samples`
    reports.
    """
    found = scope(run)
    complete: list[Traced] = []
    lacking: list[Traced] = []
    for origin, match in found.whole:
        (complete if match.is_right or held(match).all() else lacking).append((origin, match))
    for group in by_cause(complete):
        yield describing.verified(group, f"cover all {group[-1][1].rows.distinct:,} evaluated samples")
    # Beside a complete result, a shorter one is an extract of it.
    settled = {match.rows for _, match in complete}
    for group in by_cause(each for each in lacking if each[1].rows not in settled):
        yield _lost_rows(group)
    yield from _shares(run, [each for each in found.shares if each[1].rows not in settled])
    yield from describing.results_left_out(run)


def _lost_rows(group: list[Traced]) -> Finding:
    origin, match = group[0]
    rows, counts = match.rows, held(match)
    lost = np.flatnonzero(counts == 0)
    owners = np.unique(rows.rank[rows.original[lost]]).tolist()
    displaced = len(match.entries) >= rows.distinct
    absent = sorted(set(owners) - set(describing.source_ranks(match)))
    help = f"drop padding by sample id, and check that {rows.distinct:,} rows are left"
    if is_another_ranks_share(origin, match):
        help = (
            f"these are the rows of {name_ranks(describing.source_ranks(match))} alone, which overwrote the others: "
            "key rows by an id that is unique across ranks, and let only one rank write each file"
        )
    elif absent:
        help = f"gather in a group that includes {name_ranks(absent)}"
    return Finding(
        f"the {describing.rows_of(origin, match)} lack {len(lost):,} of {count_of(rows.distinct, 'evaluated sample')}",
        "error" if displaced or absent else "warning",
        ranks=owners,
        dataset=rows.epoch.loader.name,
        samples=rows.samples_of(lost),
        count=len(lost),
        where=describing.where(origin, match),
        notes=[
            f"{describing.name_keys(rows, lost)} {agree(len(lost), 'was', 'were')} computed on {name_ranks(owners)} "
            "and discarded",
            *describing.also_in(group),
        ],
        help=help,
        follows=("result-duplicates",) if counts.max() > 1 else (),
    )


def _uncovered(rows: Evaluated, savers: set[int]) -> np.ndarray:
    return np.flatnonzero(np.bincount(rows.key[np.isin(rows.rank, list(savers))], minlength=rows.distinct) == 0)


def _shares(run: Run, shares: list[Traced]) -> Iterator[Outcome]:
    # A rank's file counts even if its rows could not be traced, and ranks may save from different lines.
    savers: dict[Hashable, set[int]] = defaultdict(set)
    for result in results(run) if shares else ():
        savers[result.site, result.how].update(result.ranks)
    for origin, match in shares:
        savers[match.rows, origin.result.how].update(origin.result.ranks)
    failed = {rank for rank in run.ranks if failures_of(run, rank)}
    for group in by_cause(shares):
        for origin, match in {
            (origin.result.site, origin.result.how): (origin, match) for origin, match in group
        }.values():
            rows, result = match.rows, origin.result
            ranks = savers[result.site, result.how] | savers[rows, result.how]
            others = sorted(set(rows.shares) - ranks)
            if not len(lost := _uncovered(rows, ranks)):
                whose = f"the rows {describing.verb(origin)} on {name_ranks(ranks)} ({result.site})"
                traced = [match.keys for _, match in group if match.rows is rows]
                covered = len(np.unique(np.concatenate(traced)))
                if covered < rows.distinct:
                    yield Skipped(f"some of {whose} could not be tied to samples")
                else:
                    statement = f"{whose} together cover all {rows.distinct:,} evaluated samples"
                    yield Verified(statement, rows.epoch.loader.name, covered, rows.distinct)
            elif stops_early(run.window):
                yield Skipped(f"{name_ranks(others)} may have saved at {result.site} after these steps")
            elif any(rank in failed or not run.processes[rank].ended or run.processes[rank].cut for rank in others):
                yield Skipped(f"{name_ranks(others)} may have been about to save at {result.site} when the trace ends")
            else:
                yield Finding(
                    f"the {describing.rows_of(origin, match)} are only the share of rank {result.rank}: "
                    f"{len(lost):,} of {count_of(rows.distinct, 'evaluated sample')} are in no result",
                    "error" if match.decided else "warning",
                    ranks=others,
                    dataset=rows.epoch.loader.name,
                    samples=rows.samples_of(lost),
                    count=len(lost),
                    where=describing.where(origin, match),
                    notes=[f"{name_ranks(others)} saved nothing, having computed {describing.name_keys(rows, lost)}"],
                    help="gather the predictions of all ranks before saving, or let each rank save its own file",
                )
                break

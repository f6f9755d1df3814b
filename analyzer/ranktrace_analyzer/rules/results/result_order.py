from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.results.channels import follows_batch_rows
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.identifiers import ids_beside, is_labelled
from ranktrace_analyzer.derived.results.matching import Match, first_misplaced, match_beside
from ranktrace_analyzer.derived.results.origins import Origin
from ranktrace_analyzer.derived.results.scope import Traced, by_cause, is_another_ranks_share, scope
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Severity, Skipped
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.rules.results import describing
from ranktrace_analyzer.rules.results.describing import NAME_THEM
from ranktrace_analyzer.rules.results.disorder import name_order
from ranktrace_analyzer.rules.rule import judges_evaluation, rule, tells_of_values


@tells_of_values
@judges_evaluation
@rule
def result_order(run: Run) -> Iterator[Outcome]:
    """Final results are not in dataset order and carry no ids.

    ## What it checks

    Each row of what the job saved or returned is traced to the sample that it was computed from, also through argmax,
    softmax, sigmoid and thresholds. Row i must belong to sample i of the loader's dataset, unless ids were saved too.
    Columns of one result, such as predictions and labels, must agree on the order.

    ## Usual causes

    - `torch.cat` of a gather puts rank 0's rows first, while `DistributedSampler` deals samples out in turn.
    - Each batch is gathered and joined rank by rank.
    - The evaluation loader shuffles, or groups samples by length.
    - The collator sorts each batch by length, and nothing restores the order.

    ## How to fix it

    Gather sample ids with the predictions, and sort by them or save them too. With an unshuffled
    `DistributedSampler`, `torch.stack(gathered, 1).flatten(0, 1)[:len(dataset)]` restores the order.

    ## What it leaves alone

    A gather alone, results with ids, rows that only feed a metric, one file a rank, and streams. Features and labels
    saved together from a shuffled loader get a note. Where class predictions are too few or too alike to show their
    order, it is skipped: `ranktrace.results(name, values, ids=indices)` settles it.
    """
    found = scope(run)
    good: dict[str, list[Traced]] = {}
    crossed, disordered = [], []
    for origin, match in found.whole + found.shares:
        if other := _other_order(run, origin, match):
            crossed.append((origin, other))
    for group in by_cause(crossed):
        yield _crossed(group)
    reported = {origin for origin, _ in crossed}
    for origin, match in (each for each in found.whole if each[0] not in reported):
        what = f"the result at {origin.result.site}"
        in_order = match.decided and match.rows.has_order and first_misplaced(match) is None
        if in_order and _batches_linked(run, match.rows):
            claim = "are in dataset order" + ("" if match.is_right else ", apart from repeats or gaps")
            good.setdefault(claim, []).append((origin, match))
        elif origin.result.how == "scored":
            yield Inapplicable(f"{what} only feeds a metric, whatever its order")
        elif (ids := ids_beside(run, origin, match)) == "traced":
            good.setdefault("carry sample ids", []).append((origin, match))
        elif ids == "named":
            yield Skipped(f"{what} is not in dataset order, and the column that is named like ids could not be checked")
        elif not match.rows.has_order:
            yield Inapplicable(
                f"{what} comes from a stream or from a dataset a rank, which has no order to compare with"
            )
        elif not match.decided:
            yield Skipped(f"the values of {what} do not show their order", remedy=describing.remedy_for(origin))
        elif in_order or (_only_within_batches(match) and not _rows_certain(run, match)):
            good.setdefault("are in dataset order from batch to batch", []).append((origin, match))
            reason = f"rows within a batch of {what} could not be tied to their samples"
            yield Skipped(reason, remedy=describing.remedy_for(origin))
        else:
            disordered.append((origin, match))
    for group in by_cause(disordered, lambda match: name_order(match).name):
        yield _disordered(run, group)
    for claim, traced in good.items():
        yield from (describing.verified(group, claim) for group in by_cause(traced))
    if found.shares and not found.whole:
        yield Skipped("each rank keeps its own rows", remedy=f"after merging them, {NAME_THEM}")
    yield from describing.results_left_out(run)


@derived
def _unlinked_passes(run: Run) -> set[tuple[int, int]]:
    unlinked = run.collect(lambda batches: batches.filter(linked=False).unique(), "batches", "pass_id", "linked")
    return set(unlinked.drop("linked").rows())


def _batches_linked(run: Run, rows: Evaluated) -> bool:
    unlinked = _unlinked_passes(run)
    return not unlinked or not any((rank, each.id) in unlinked for rank, each in rows.epoch.passes.items())


def _rows_certain(run: Run, match: Match) -> bool:
    channel = match.channel
    return channel is not None and _batches_linked(run, match.rows) and follows_batch_rows(run, match.rows, channel)


def _only_within_batches(match: Match) -> bool:
    """Whether reordering the rows of each batch could put the result in order."""
    rows = match.rows
    ordered = match.entries[np.argsort(match.keys, kind="stable")]
    return all(np.array_equal(column[match.entries], column[ordered]) for column in (rows.rank, rows.batch))


def _other_order(run: Run, origin: Origin, match: Match) -> Match | None:
    for other in origin.beside:
        if not (match.decided and other.decided) or other.entries is match.entries:
            continue
        if len(other.keys) != len(match.keys) or match_beside(run, other, match.column):
            continue
        if _batches_differ(match, other) or (_rows_certain(run, match) and _rows_certain(run, other)):
            return other
    return None


def _batches_differ(one: Match, other: Match) -> bool:
    rows = one.rows
    first, second = rows.original[one.keys], rows.original[other.keys]
    return bool(((rows.rank[first] != rows.rank[second]) | (rows.batch[first] != rows.batch[second])).any())


def _disordered(run: Run, group: list[Traced]) -> Finding:
    origin, match = group[0]
    rows, (name, why, advice, is_shuffle) = match.rows, name_order(match)
    shown = min(len(match.keys), rows.distinct)
    wrong = match.keys[:shown] != np.arange(shown)
    first = first_misplaced(match) or 0
    entry, notes = match.entries[first], [why]
    severity: Severity = "warning" if match.pattern == "other" else "error"
    if is_labelled(run, origin, match):
        notes.append("labels are in the same order, so metrics are right; matching rows to the dataset is not")
        if origin.result.how == "saved":
            severity = "note" if is_shuffle else "warning"
    return Finding(
        f"the {describing.rows_of(origin, match)} are {name} and carry no ids: {wrong.sum():,} of them are in another "
        "sample's row",
        severity,
        ranks=describing.source_ranks(match),
        dataset=rows.epoch.loader.name,
        samples=rows.sample[match.entries[:shown][wrong]],
        where=describing.where(origin, match),
        evidence=describing.order_around(
            origin,
            match,
            [first],
            f"sample {rows.sample[entry]}, from rank {rows.rank[entry]}, batch {rows.batch[entry]}",
        ),
        notes=notes + describing.also_in(group),
        help=advice,
        follows=("result-missing",) if is_another_ranks_share(origin, match) else (),
    )


def _crossed(group: list[Traced]) -> Finding:
    origin, other = group[0]
    lead = origin.match or other
    rows, wrong = lead.rows, np.flatnonzero(lead.keys != other.keys)
    shown = range(max(0, wrong[0] - 4), min(wrong[0] + 8, len(lead.keys)))
    names = [f"`{each.column.name}`" for each in (lead, other)]
    table = {name: list(map(str, rows.sample[each.entries[shown]])) for name, each in zip(names, (lead, other))}
    witness = Table({"row": list(map(str, shown))} | table, [wrong[0] - shown.start], "two samples in one row")
    orders = [f"{name} is {name_order(each).name}" for name, each in zip(names, (lead, other))]
    return Finding(
        f"{names[0]} and {names[1]} are in different orders: {len(wrong):,} of {len(lead.keys):,} "
        f"{describing.verb(origin)} rows pair two samples",
        ranks=describing.source_ranks(lead),
        dataset=rows.epoch.loader.name,
        samples=rows.sample[lead.entries[wrong]],
        count=len(np.unique(lead.keys[wrong])),
        where=describing.where(origin, lead),
        evidence=[witness] if rows.has_order else [],
        notes=([", and ".join(orders)] if rows.has_order else []) + describing.also_in(group),
        help="gather, reorder and cut every column in the same way",
        follows=("result-missing",) if is_another_ranks_share(origin, lead) else (),
    )

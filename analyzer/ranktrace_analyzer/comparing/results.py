"""Compares final results, joined by sample: which samples they hold, in what order, and with what values."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.comparing.finals import CLASSES, Final
from ranktrace_analyzer.comparing.joining import Join, first_mismatch
from ranktrace_analyzer.comparing.samples import side_by_side
from ranktrace_analyzer.comparing.timeline import SIDES
from ranktrace_analyzer.findings.differences import Compared, Difference
from ranktrace_analyzer.findings.evidence import Evidence, Table
from ranktrace_analyzer.findings.wording import agree, count_of, name_samples

_BEFORE, _SHOWN = 4, 16


def pair_results(a: list[Final], b: list[Final]) -> list[tuple[Final, Final]]:
    """In order, if there are as many. Otherwise by line and loader from the last, as a resumed run lacks the first."""
    if len(a) == len(b):
        return list(zip(a, b))
    by_line: dict[tuple[str, str | None], list[Final]] = defaultdict(list)
    for final in b:
        by_line[final.site, final.loader].append(final)
    found = [(final, own.pop()) for final in reversed(a) if (own := by_line[final.site, final.loader])]
    return found[::-1]


def _rows_around(join: Join, row: int) -> list[Evidence]:
    start = max(0, row - _BEFORE)
    rows = {side: keys[start : start + _SHOWN] for side, keys in zip(SIDES, join.keys)}
    table = side_by_side(join, rows, [row - start], "the first row that differs")
    numbers = [str(start + at) for at in range(max(map(len, rows.values())))]
    return [Table({"row": numbers} | table.rows, table.marked, table.caption)]


def _held(join: Join) -> Iterator[Difference]:
    for side, (name, other) in enumerate((SIDES, SIDES[::-1])):
        if len(keys := join.only_in(side)):
            samples, total = join.samples[keys], count_of(join.size(side), "sample")
            message = f"{other}'s result lacks {len(keys):,} of the {total} in {name}'s"
            notes = [f"{name_samples(np.sort(samples))} {agree(len(keys), 'is', 'are')} lost in {other}"]
            yield Difference("result-samples", message, notes=notes, side=name).about(samples)
        if len(keys := join.more_often_in(side)):
            samples, extra = join.samples[keys], int((join.counts[side] - join.counts[1 - side])[keys].sum())
            message = f"{name}'s result holds {count_of(len(keys), 'sample')} more often than {other}'s"
            repeated = f"{name_samples(np.sort(samples))} {agree(len(keys), 'is', 'are')} repeated in {name}"
            notes = [f"{repeated}, in {count_of(extra, 'extra row')}"]
            yield Difference("result-repeats", message, notes=notes, side=name).about(samples)


def _arrangement(a: Final, b: Final, join: Join) -> list[Difference]:
    found = list(_held(join))
    row = first_mismatch(*join.keys) if a.is_ordered and b.is_ordered else None
    if row is not None:
        moved = 0 if found else int((join.keys[0] != join.keys[1]).sum())
        message = f"the results hold the same samples, and {moved:,} of {count_of(len(a), 'row')} in another order"
        found = found or [Difference("result-order", message)]
        found[-1].evidence = _rows_around(join, row)
    return found


def _values(a: Final, b: Final, join: Join | None) -> tuple[list[Difference], int]:
    """Also how many rows were compared."""
    names = [name for name in a.columns if name in b.columns]
    if join is None:
        names = [name for name in names if len(a.columns[name]) == len(b.columns[name])]
    unequal, compared = {}, 0
    for name in names:
        in_a, in_b = join.pairs if join else (slice(None), slice(None))
        unequal[name] = np.flatnonzero(a.columns[name][in_a] != b.columns[name][in_b])
        compared = max(compared, len(a.columns[name][in_a]))
    changed = [name for name in names if len(unequal[name]) and not name.endswith(CLASSES)]
    if not changed:
        return [], compared
    rows = np.flatnonzero(np.bincount(np.concatenate([unequal[name] for name in changed])))
    message = (
        f"{len(rows):,} of {count_of(compared, 'row')} of the results {agree(len(rows), 'has', 'have')} other values"
    )
    difference = Difference("result-values", message, count=len(rows))
    if join:
        samples = join.distinct(join.keys[0][join.pairs[0][rows]])
        difference.about(samples).notes.append(f"joined by sample: {name_samples(np.sort(samples))}")
    else:
        difference.notes.append(f"the first is row {rows[0]}; the rows have no indices, so they may only have moved")
    if any(changed):
        difference.notes.append(f"in {', '.join(changed[:8])}")
    if classes := [unequal[name + CLASSES] for name in changed if name + CLASSES in unequal]:
        moved = max(map(len, classes))
        rounding = (
            "the top classes of every row are the same, so it may be rounding: a digest shows the smallest change"
        )
        difference.notes.append(f"the top classes differ in {count_of(moved, 'row')}" if moved else rounding)
    return [difference], compared


def _compare_pair(a: Final, b: Final, by_digest: bool, found: Compared) -> list[Difference]:
    what = f"the result at {a.site}"
    join = None if a.ids is None or b.ids is None else Join.of([a.ids, b.ids], [a.samples, b.samples])
    rows_line_up = a.is_ordered == b.is_ordered and (a.is_ordered or len(a) == len(b))
    if join is None and not rows_line_up:
        found.not_compared.append(f"{what}: it is saved a file a rank, and its rows have no indices")
        return []
    differences = _arrangement(a, b, join) if join else []
    if join is None and len(a) != len(b):
        return [Difference("result-samples", f"the result has {count_of(len(a), 'row')} in A and {len(b):,} in B")]
    if not differences:
        order = ", in the same order" if a.is_ordered and b.is_ordered else ""
        found.same.append(f"{what} holds the same samples{order}" if join else f"{what} has as many rows")
    values, compared = _values(a, b, join) if by_digest else ([], 0)
    if compared and not values:
        how = ", joined by sample" if join else ""
        found.same.append(f"{what} has the same values in {count_of(compared, 'row')}{how}")
    elif by_digest and not compared:
        found.not_compared.append(f"the values of {what}: the runs' results have no column or sample in common")
    if compared and (alone := [name for name in a.columns.keys() ^ b.columns.keys() if not name.endswith(CLASSES)]):
        found.not_compared.append(f"columns of {what} that only one run has: {', '.join(sorted(alone)[:8])}")
    return differences + values


def compare_results(pairs: list[tuple[Final, Final]], by_digest: bool, found: Compared) -> None:
    """A job that evaluates every epoch differs every epoch, so a line speaks once for each kind of difference."""
    alike: dict[tuple[str | None, ...], list[Difference]] = defaultdict(list)
    for a, b in pairs:
        for difference in _compare_pair(a, b, by_digest, found):
            difference.dataset = a.loader or b.loader
            difference.where = a.site if a.site == b.site else f"{a.site} in A, {b.site} in B"
            alike[difference.where, difference.dataset, difference.aspect, difference.side].append(difference)
    for first, *later in alike.values():
        if later:
            first.notes.append(f"{count_of(len(later), 'later result')} from this line likewise")
        found.differences.append(first)

"""Which samples each run read, how often, in which step and in what order."""

from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.comparing.joining import Join, first_mismatch, sorted_pairs
from ranktrace_analyzer.comparing.timeline import SIDES, Timeline
from ranktrace_analyzer.findings.differences import Compared, Difference
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.wording import agree, count_of, letter, name_samples

_SHOWN = 16


def _names(join: Join, keys: np.ndarray, letters: dict[int, str]) -> list[str]:
    """Indices; or, for samples that have none, a letter for each."""
    found = zip(keys[:_SHOWN].tolist(), join.samples[keys[:_SHOWN]].tolist())
    names = [str(sample) if sample >= 0 else letters.setdefault(key, letter(len(letters))) for key, sample in found]
    return [*names, "..."] if len(keys) > _SHOWN else names


def side_by_side(join: Join, rows: dict[str, np.ndarray], marked: list[int], caption: str = "") -> Table:
    letters: dict[int, str] = {}
    cells = {label: _names(join, keys, letters) for label, keys in rows.items()}
    return Table(cells, marked, caption or ("(a letter stands for one content)" if letters else ""))


def _parting(line: Timeline, join: Join | None) -> Difference | None:
    """The first tick whose samples, pooled over the ranks, differ. Without a join, only their number is known."""
    ticks = [line.of_deliveries(side) for side in (0, 1)]
    keys = join.keys if join else [np.zeros(len(own), np.int32) for own in ticks]
    words = [sorted_pairs(*pair) for pair in zip(ticks, keys)]
    if (at := first_mismatch(*words)) is None:
        return None
    tick = min(int(own[at]) >> 32 for own in words if at < len(own))
    a, b = (own[own.searchsorted(tick << 32) : own.searchsorted(tick + 1 << 32)].astype(np.int32) for own in words)
    if at in map(len, words) and not (len(a) and len(b)):
        ended, other = SIDES if len(b) else SIDES[::-1]
        return line.difference("steps", f"{ended} has ended before {line.label(tick)}, and {other} goes on", tick)
    if len(a) == len(b):
        message = f"{line.label(tick)} is the first with other samples"
    else:
        message = f"{line.label(tick)} has {count_of(len(a), 'sample')} in A and {len(b):,} in B"
    if join is None:
        return line.difference("steps", message, tick)
    rows = {"in both": np.intersect1d(a, b), "only in A": np.setdiff1d(a, b), "only in B": np.setdiff1d(b, a)}
    apart = np.concatenate([rows["only in A"], rows["only in B"]])
    rows = {label: own for label, own in rows.items() if len(own)} if len(apart) else {"A": a, "B": b}
    return line.difference("steps", message, tick, evidence=[side_by_side(join, rows, [])]).about(join.samples[apart])


def _reordering(line: Timeline, join: Join) -> Difference | None:
    """Where each rank's own sequence first differs. Both runs have as many deliveries, and as many replicas."""
    if (at := first_mismatch(*join.keys)) is None:
        return None
    ticks = line.of_deliveries(0)
    at = int(np.where(join.keys[0] != join.keys[1], ticks, np.iinfo(np.int32).max).argmin())
    feed, start = line.feeds[0], max(0, at - _SHOWN // 4)
    rank = feed.batches["rank"][int(feed.owner[at])]
    own = np.flatnonzero(feed.batches["rank"].to_numpy()[feed.owner[start : start + _SHOWN]] == rank) + start
    rows = {side: keys[own] for side, keys in zip(SIDES, join.keys)}
    table = side_by_side(join, rows, [int(own.searchsorted(at))], f"on rank {rank}")
    how = (
        "within a step, its samples go to other ranks or rows" if line.by_step else "the samples come in another order"
    )
    return line.difference("order", how, int(ticks[at]), evidence=[table])


def _first_tick(line: Timeline, join: Join, side: int, keys: np.ndarray) -> int:
    chosen = np.zeros(len(join.samples), bool)
    chosen[keys] = True
    return int(line.of_deliveries(side)[chosen[join.keys[side]]].min())


def _unequal_counts(line: Timeline, join: Join) -> Iterator[Difference]:
    for side, (name, other) in enumerate((SIDES, SIDES[::-1])):
        if len(keys := join.only_in(side)):
            samples, total = join.samples[keys], join.size(side)
            message = (
                f"{other} never reads {len(keys):,} of the {count_of(total, f'{line.name} sample')} that {name} reads"
            )
            notes = []
            if samples.min() >= 0:
                notes.append(f"{name_samples(np.sort(samples))} {agree(len(keys), 'is', 'are')} only in {name}")
            yield line.difference("samples", message, _first_tick(line, join, side, keys), notes=notes).about(samples)
        if len(keys := join.more_often_in(side)):
            samples, extra = join.samples[keys], int((join.counts[side] - join.counts[1 - side])[keys].sum())
            message = f"{name} reads {count_of(len(keys), f'{line.name} sample')} more often than {other} does"
            notes = [f"{name_samples(np.sort(samples))}: {count_of(extra, 'more delivery', 'more deliveries')} in all"]
            yield Difference("repeats", message, line.name, where=f"{line.name} loader", notes=notes).about(samples)


def compare_samples(line: Timeline, join: Join | None, has_result: bool, found: Compared) -> None:
    """`has_result`: a final result of this loader is compared too, and shows whether repeats were counted."""
    a, b = line.feeds
    name, size = line.name, count_of(len(a.owner), "delivery", "deliveries")
    counts = list(_unequal_counts(line, join)) if join else []
    kept = []
    if has_result and counts and all(each.aspect == "repeats" for each in counts):
        repeats = "; ".join(each.message for each in counts)
        found.same.append(f"{name}: both read the same samples ({repeats}, which matters only in a result)")
    elif join and not counts:
        distinct = count_of(join.size(0), "sample")
        found.same.append(f"{name}: both read the same {distinct}, equally often ({size})")
    else:
        kept = counts
    # How an evaluation is dealt into batches changes nothing that its samples and its result do not show.
    if a.trains and (parting := _parting(line, join)):
        found.differences.append(parting)
    elif join and not counts and a.replicas == b.replicas and (reordering := _reordering(line, join)):
        found.differences.append(reordering)
    elif a.trains:
        ticks = count_of(len(np.unique(line.ticks[0])), line.unit)
        found.same.append(f"{name}: each of {ticks} has {'the same' if join else 'as many'} samples in both")
    found.differences += kept

"""For each final result, the sample that each of its rows came from."""

import bisect
import functools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ranktrace_analyzer.derived.loaders.epochs import Epoch, epochs
from ranktrace_analyzer.derived.results.arrangements import own_share
from ranktrace_analyzer.derived.results.columns import Column, Result, results
from ranktrace_analyzer.derived.results.evaluated import Evaluated, evaluated
from ranktrace_analyzer.derived.results.matching import Match, match_beside, match_column
from ranktrace_analyzer.reading.run import Run, derived

RECENT_EPOCHS = 6  # how far back a result's evaluation is looked for


@dataclass(eq=False)
class Origin:
    """The columns of one result that came from one evaluation. `match` is None if no column could be traced."""

    result: Result
    match: Match | None = None
    beside: list[Match] = field(default_factory=list)  # the other columns with as many rows
    unfinished: bool = False  # the evaluation before it did not finish on every rank

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def epoch(self) -> Epoch | None:
        return self.match.rows.epoch if self.match else None

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """One for each row of the traced column, or else of the longest."""
        column = self.match.column if self.match else max(self.result.columns, key=len, default=None)
        return np.zeros(0, np.uint64) if column is None else column.views["result"]

    @property
    def positions(self) -> np.ndarray:
        """Each row's position in the loader's dataset; -1 if unknown."""
        return self._for_rows("position")

    @property
    def samples(self) -> np.ndarray:
        """Each row's root dataset index; -1 if unknown."""
        return self._for_rows("sample")

    def _for_rows(self, name: str) -> np.ndarray:
        if self.match is None or not self.match.decided:
            return np.full(len(self.digests), -1)
        own = getattr(self.match.rows, name)[self.match.entries]
        return np.repeat(own, len(self.digests) // len(own))


@derived
def _evaluations(run: Run) -> dict[int, tuple[list[float], list[Epoch]]]:
    """By rank: its evaluations, and when it began each."""
    own = defaultdict(list)
    for epoch in epochs(run):
        for rank, each in epoch.passes.items():
            if epoch.phase == "evaluate":
                own[rank].append((each.info.time, each.id, epoch))
    ordered = {rank: sorted(found, key=lambda entry: entry[:2]) for rank, found in own.items()}
    return {rank: ([entry[0] for entry in found], [entry[2] for entry in found]) for rank, found in ordered.items()}


def _recent(run: Run, result: Result) -> list[Epoch]:
    """The latest first."""
    times, own = _evaluations(run).get(result.rank, ([], []))
    end = bisect.bisect_right(times, result.time)
    return own[max(0, end - RECENT_EPOCHS) : end][::-1]


def gives_ids(result: Result, column: Column) -> bool:
    return result.how == "named" and column.name.partition("[")[0] == "ids"


def _is_too_short(rows: Evaluated, result: Result, column: Column) -> bool:
    """A batch, a preview or a summary. Jobs save thousands of these, so they are not looked into."""
    return 2 * len(column) < len(rows.shares.get(result.rank, ())) and 2 * len(column) < rows.distinct


def _best_match(run: Run, result: Result, column: Column, recent: list[Epoch]) -> Match | None:
    best = None
    for epoch in recent:
        if best and (best.is_right or (best.decided and best.rows.epoch.loader is epoch.loader)):
            continue
        if (rows := evaluated(run, epoch)) and not _is_too_short(rows, result, column):
            found = match_column(run, rows, column, result.rank, gives_ids(result, column))
            best = found if found and (best is None or found.merit > best.merit) else best
    return best


def _counted(run: Run, result: Result, recent: list[Epoch]) -> Match | None:
    """The user's word that a result has one row a sample lets its length speak, even if its values cannot."""
    if result.how not in ("named", "returned", "scored") or not (rows := evaluated(run, recent[0])):
        return None
    right_lengths = {other.distinct for epoch in recent if (other := evaluated(run, epoch))}
    if any(len(column) in right_lengths for column in result.columns):
        return None
    for column in result.columns:
        if len(column) == len(rows):
            return Match(column, rows, None, "other", np.arange(len(rows)), decided=False)
        if len(column) == len(share := own_share(rows, result.rank)):
            return Match(column, rows, None, "share", share, decided=False)
    return None


def _variety(column: Column) -> int:
    """A counter may number the rows of any samples."""
    return 0 if column.is_counter else len(np.unique(column.views["result"][:256]))


def _trace(run: Run, result: Result) -> list[Origin]:
    recent = _recent(run, result)
    finished = [epoch for epoch in recent if epoch.finished]
    found: list[Origin] = []
    # The column that best tells rows apart leads, so that one of few values cannot seem to disagree with it.
    for column in sorted(result.columns, key=_variety, reverse=True) if len(result.columns) > 1 else result.columns:
        leads = [(origin, origin.match) for origin in found if origin.match and len(origin.digests) == len(column)]
        alike = ((origin, match_beside(run, lead, column)) for origin, lead in leads if lead.decided)
        origin, match = next((pair for pair in alike if pair[1]), (None, None))
        if match is None and column.is_counter and result.may_be_log:
            continue
        if match := match or _best_match(run, result, column, finished):
            origin = origin or next((origin for origin, lead in leads if lead.rows is match.rows), None)
            if origin is None:
                found.append(Origin(result, match))
            elif origin.match and match.decided and not origin.match.decided:
                origin.match = match
            else:
                origin.beside.append(match)
    if found or not recent:
        return found or [Origin(result)]
    return [Origin(result, _counted(run, result, finished))] if recent[0].finished else [Origin(result, None, [], True)]


def _may_hold_predictions(run: Run, origin: Origin) -> bool:
    """A text file or a pickle is taken for a result only if it was traced, or has a row for each evaluated sample."""
    result = origin.result
    if not result.may_be_log or origin.match is not None or not run.has_values:  # a bundle holds no others
        return True
    evaluations = filter(None, (evaluated(run, epoch) for epoch in _recent(run, result)))
    sizes = {size for rows in evaluations for size in (len(rows), rows.distinct, len(own_share(rows, result.rank)))}
    return any(len(column) in sizes for column in result.columns)


@derived
def origins(run: Run) -> list[Origin]:
    """One for each result, or several if its columns came from several evaluations."""
    found = (origin for result in results(run) for origin in _trace(run, result))
    return [origin for origin in found if _may_hold_predictions(run, origin)]


@derived
def result_keys(run: Run) -> set[tuple[int, int]]:
    """The rank and id of each `result` event that has an origin."""
    return {(rank, origin.result.id) for origin in origins(run) for rank in origin.result.ranks}

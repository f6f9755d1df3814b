"""The final results of a run, each as the sample and the digests of every row."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ranktrace.format.digest import mix
from ranktrace_analyzer.derived.results.matching import Match
from ranktrace_analyzer.derived.results.origins import Origin, origins
from ranktrace_analyzer.derived.results.scope import scope
from ranktrace_analyzer.reading.run import Run

CLASSES = " (top classes)"


@dataclass(eq=False)
class Final:
    site: str
    loader: str | None  # None if its rows were not traced to an evaluation
    ids: np.ndarray | None  # None if they were not tied to indices
    samples: np.ndarray | None
    columns: dict[str, np.ndarray]  # a digest a row; under the name and CLASSES, one of the row's top classes
    is_ordered: bool = True  # and not the files of several ranks, joined

    def __len__(self) -> int:
        return max(map(len, self.columns.values()), default=0)


def _columns(origin: Origin, rows: int | None) -> dict[str, np.ndarray]:
    matches = filter(None, [origin.match, *origin.beside])
    found = {}
    for column in [match.column for match in matches] or origin.result.columns:
        for kind, name in (("result", column.name), ("result-ranking", column.name + CLASSES)):
            digests = column.views.get(kind)
            if digests is not None and rows and len(digests) % rows == 0:
                # Where a sample has several rows, they count as one.
                table = digests.reshape(rows, -1)
                is_single = table.shape[1] == 1
                found[name] = (
                    digests.copy() if is_single else mix(table + np.arange(table.shape[1], dtype=np.uint64)).sum(1)
                )
            elif digests is not None and not rows:
                found[name] = digests.copy()
    return found


def _final(origin: Origin, match: Match | None) -> Final:
    loader = origin.epoch.loader.name if origin.epoch else None
    if match is None or not match.decided or match.rows.sample.min() < 0 or not match.rows.has_order:
        return Final(origin.result.site, loader, None, None, _columns(origin, None))
    samples = match.rows.sample[match.entries]
    ids = samples if len(match.rows.epoch.first.roots) == 1 else match.rows.position[match.entries]
    return Final(origin.result.site, loader, ids, samples, _columns(origin, len(ids)))


def _joined(shares: list[Final]) -> Final:
    def together(arrays: list[np.ndarray | None]) -> np.ndarray | None:
        known = [array for array in arrays if array is not None]
        return np.concatenate(known) if len(known) == len(arrays) else None

    first = shares[0]
    if len(shares) == 1:
        return first
    names = [name for name in first.columns if all(name in share.columns for share in shares)]
    columns = {name: np.concatenate([share.columns[name] for share in shares]) for name in names}
    ids, samples = together([share.ids for share in shares]), together([share.samples for share in shares])
    return Final(first.site, first.loader, ids, samples, columns, is_ordered=False)


def finals_of(run: Run) -> list[Final]:
    """In the order in which they were made. The shares that ranks saved from one line are one result."""
    shares, whole = dict(scope(run).shares), dict(scope(run).whole)
    groups: dict[Hashable, list[Final]] = defaultdict(list)
    earlier: Counter[Hashable] = Counter()
    for origin in origins(run):
        key: Hashable = origin
        if origin in shares:
            place = origin.epoch, origin.result.site
            earlier[place, origin.result.rank] += 1
            key = place, earlier[place, origin.result.rank]
        groups[key].append(_final(origin, shares.get(origin) or whole.get(origin)))
    return [final for group in groups.values() if len(final := _joined(group))]

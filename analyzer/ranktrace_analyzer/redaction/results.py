"""What stands in for the `values` table in a bundle: for each result, only which evaluated row each of its rows is.

Digests of labels, ids and classes would show which are equal, and beside an index that is their value. So every
evaluated sample gets one number, and a result is its list of those. Only a result that was traced by a model's raw
outputs is kept: whether classes or ids suffice to trace one depends on what they are.
"""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa

from ranktrace.format.arrow import build_from_rows
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.identifiers import ids_beside
from ranktrace_analyzer.derived.results.matching import Match, first_misplaced
from ranktrace_analyzer.derived.results.origins import Origin, origins
from ranktrace_analyzer.derived.results.scope import scope
from ranktrace_analyzer.reading.run import Run, derived

_RAW = ("output", "scored")


def _raw_match(origin: Origin) -> Match | None:
    matches = [match for match in (origin.match, *origin.beside) if match is not None and match.decided]
    raw = [match for match in matches if match.channel is not None and match.channel.kind in _RAW]
    return min(raw, key=lambda match: origin.result.columns.index(match.column), default=None)


def _needs_ids(run: Run, origin: Origin, match: Match) -> bool:
    """Whether it is right only because it carries ids."""
    if not match.rows.has_order or origin.result.how == "scored" or first_misplaced(match) is None:
        return False
    return origin.match is not None and ids_beside(run, origin, origin.match) == "traced"


@derived
def public_values(run: Run) -> dict[int, pa.Table]:
    """By rank."""
    found: dict[int, list[tuple[object, ...]]] = defaultdict(list)
    numbered: dict[tuple[Evaluated, int], np.ndarray] = {}
    columns: Counter[object] = Counter()
    whole, first = {origin for origin, _ in scope(run).whole}, 1
    for origin in origins(run):
        if (match := _raw_match(origin)) is None:
            continue
        rows, result, each = match.rows, origin.result, len(match.column) // len(match.entries)
        if (rows, each) not in numbered:
            samples = rows.key if rows.has_order else np.arange(len(rows))  # a stream's keys come from its contents
            numbers = numbered[rows, each] = (first + samples[:, None] * each + np.arange(each)).astype(np.uint64)
            first += numbers.size
            for rank, share in rows.shares.items():
                own = numbers[share.start : share.stop].ravel()
                found[rank].append(("output", rows.epoch.passes[rank].id, 0, -1, f"field{each}", own))
        columns[result] += 1
        views = [("result", f"field{columns[result]}", numbered[rows, each][match.entries].ravel())]
        if origin in whole and _needs_ids(run, origin, match):
            positions = np.repeat(rows.position[match.entries], each).astype(np.uint64)
            name = f"field{columns[result]}_ids"
            views += [("result", name, positions + np.uint64(2**62)), ("result-index", name, positions)]
        for rank in result.ranks:
            found[rank] += [(kind, *result.place, result.id, name, digests) for kind, name, digests in views]
    return {rank: pa.Table.from_batches([build_from_rows("values", own)]) for rank, own in found.items()}

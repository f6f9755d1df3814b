"""What was saved beside a result: ids, so that its order does not matter, or labels, so that it matters less."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Literal

import numpy as np

from ranktrace.format.events import Structure
from ranktrace_analyzer.derived.results.columns import Column
from ranktrace_analyzer.derived.results.matching import Match, match_beside, tells_apart
from ranktrace_analyzer.derived.results.origins import Origin, gives_ids, origins
from ranktrace_analyzer.reading.run import Run, derived

Ids = Literal["traced", "named"]  # `named`: only a column's name or type, and its variety, suggest that it holds ids


@derived
def _id_fields(run: Run) -> set[str]:
    """Batch fields that hold one integer or one text a sample."""
    fields = (field for event in run.all(Structure) for field in event.fields)
    return {path for path, dtype, dimensions in fields if dimensions == 1 and "float" not in dtype}


def _kind_of_ids(column: Column) -> Ids | None:
    if "result-index" in column.views:
        return "traced"
    head = column.views["result"][:256]
    # A text of its own for each row, such as its question, tells a reader which sample it is.
    return (
        "named"
        if (column.named_like_ids or "result-text" in column.views) and 2 * len(np.unique(head)) >= len(head)
        else None
    )


def holds_ids(run: Run, origin: Origin, match: Match) -> bool:
    channel = match.channel
    if gives_ids(origin.result, match.column):
        return True
    if channel is None or origin.result.how in ("returned", "scored") or not tells_apart(match.rows, channel):
        return False
    if channel.kind == "sent-rows":  # one value of its own for each row, gathered in step with the others
        return _kind_of_ids(match.column) is not None
    return channel.kind == "index" or (channel.kind == "field" and channel.name in _id_fields(run))


@derived
def _saved_together(run: Run) -> dict[Hashable, list[Origin]]:
    found: dict[Hashable, list[Origin]] = defaultdict(list)
    for origin in origins(run):
        if origin.result.how in ("saved", "named"):
            found[origin.result.rank, origin.result.place, len(origin.digests)].append(origin)
    return found


def _companions(run: Run, origin: Origin) -> list[Origin]:
    """The result, and the files of its length that were saved with it."""
    together = _saved_together(run).get((origin.result.rank, origin.result.place, len(origin.digests)), [])
    return together[:16] + [origin] if origin.result.how in ("saved", "named") else [origin]


def _in_step_with(run: Run, origin: Origin, match: Match) -> Iterator[tuple[Origin, Match]]:
    """The columns, in this result or saved with it, whose rows are in the same order. It is one of them."""
    for other in _companions(run, origin):
        for each in filter(None, (other.match, *other.beside)):
            if each is match or (each.rows is match.rows and match_beside(run, match, each.column)):
                yield other, each


def ids_beside(run: Run, origin: Origin, match: Match) -> Ids | None:
    if any(holds_ids(run, other, each) for other, each in _in_step_with(run, origin, match)):
        return "traced"
    # Ids that never were in a batch, such as file names, cannot be traced.
    found: list[Ids | None] = []
    for other in _companions(run, origin):
        traced = [each.column for each in (other.match, *other.beside) if each]
        for column in other.result.columns:
            if column in traced or len(column) != len(match.column):
                continue
            # Rows that lie as a gather left them were not sorted by the numbers beside them.
            if column.is_counter and other.result.may_be_log and match.pattern != "other":
                continue
            if gives_ids(other.result, column):
                found.append("traced")
            elif other.result.how != "returned":
                found.append(_kind_of_ids(column))
    return "traced" if "traced" in found else next(filter(None, found), None)


def is_labelled(run: Run, origin: Origin, match: Match) -> bool:
    """Whether outputs and fields of their batches were kept in one order, so that each row still has its label."""
    columns = (column for other in _companions(run, origin) for column in other.result.columns)
    others = [column for column in columns if column is not match.column and len(column) == len(match.column)]
    if match.channel is not None and match.channel.kind == "field":
        return bool(others)
    beside = (match_beside(run, match, column) for column in others)
    return any(each and each.channel and each.channel.kind in ("field", "scored") for each in beside)

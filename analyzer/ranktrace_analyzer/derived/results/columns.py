"""What the job saved, returned or scored, as columns of row digests."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ranktrace.format.events import ResultMade
from ranktrace_analyzer.derived.results.values import values
from ranktrace_analyzer.reading.run import Run, derived

_ID_NAME = re.compile(r"(.*[._])?(\w?u?u?ids?|idxs?|index|indices|keys?|\w*names?|paths?|files?)(\[\*?\])?", re.I)


@dataclass(eq=False)
class Column:
    name: str
    views: dict[str, np.ndarray]  # by the kind of value: `result`, `result-ranking` and so on

    def __len__(self) -> int:
        return len(self.views["result"])

    @property
    def named_like_ids(self) -> bool:
        return bool(_ID_NAME.fullmatch(self.name))


@dataclass(eq=False)
class Result:
    id: int  # of its event
    name: str
    how: str  # `saved`, `named` by the user, `returned` or `scored` by a library, or `local` to each rank
    site: str
    time: float
    place: tuple[int, int]  # the pass and batch that its first rank was given last
    ranks: list[int]  # those that hold these same rows
    columns: list[Column] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return self.ranks[0]


def _column(name: str, blocks: dict[str, list[np.ndarray]]) -> Column:
    """A long column was recorded a block at a time."""
    return Column(name, {kind: own[0] if len(own) == 1 else np.concatenate(own) for kind, own in blocks.items()})


@derived
def results(run: Run) -> list[Result]:
    """In each rank's order. A result that several ranks hold alike is given once."""
    if not run.all(ResultMade):
        return []
    table = values(run)
    views: dict[tuple[int, int], dict[str, dict[str, list[np.ndarray]]]] = defaultdict(lambda: defaultdict(dict))
    own = table.index.filter(pl.col("kind").str.starts_with("result")).sort("start")
    for rank, owner, name, kind, start, size in own.select("rank", "owner", "name", "kind", "start", "size").rows():
        views[rank, owner][name].setdefault(kind, []).append(table.digests[start : start + size])
    found: list[Result] = []
    earlier: dict[tuple[object, ...], Result] = {}
    for event in run.all(ResultMade):
        named = views.get((event.rank, event.id), {})
        columns = [_column(name, kinds) for name, kinds in named.items() if "result" in kinds]
        heads = (column.views["result"][:16].tobytes() for column in columns)
        twin = earlier.get(key := (event.id, event.site, event.how, *heads))
        if twin and all(np.array_equal(a.views["result"], b.views["result"]) for a, b in zip(twin.columns, columns)):
            twin.ranks.append(event.rank)
        else:
            pass_id, batch = event.place
            facts = event.name or "", event.how, event.site, event.time, (pass_id, batch)
            earlier[key] = Result(event.id, *facts, [event.rank], columns)
            found.append(earlier[key])
    return found

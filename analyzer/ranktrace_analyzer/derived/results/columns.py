"""What the job saved, returned or scored, as columns of row digests."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ranktrace.format.events import ResultMade
from ranktrace_analyzer.derived.results.values import values
from ranktrace_analyzer.reading.run import Run, derived

_ID_NAME = re.compile(r"(.*[._])?(\w?u?u?ids?|idxs?|index|indices|keys?|\w*names?|paths?|files?)(\[\*?\])?", re.I)
MOST_CLASSES = 64  # a column with so few texts may hold the names of classes


@dataclass(eq=False)
class Column:
    name: str
    views: dict[str, np.ndarray]  # by the kind of value: `result`, `result-ranking` and so on

    def __len__(self) -> int:
        return len(self.views["result"])

    @property
    def is_counter(self) -> bool:
        return "result-counter" in self.views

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
    may_be_log: bool = False  # it is a text file or a pickle, as a job's logs and settings are

    @property
    def rank(self) -> int:
        return self.ranks[0]


def first_seen_codes(digests: np.ndarray) -> np.ndarray:
    """Each value's number in the order of first appearance. Two columns that only name their classes apart agree."""
    _, firsts, codes = np.unique(digests, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes].astype(np.uint64)


def _column(name: str, blocks: dict[str, list[np.ndarray]]) -> Column:
    """A long column was recorded a block at a time."""
    views = {kind: own[0] if len(own) == 1 else np.concatenate(own) for kind, own in blocks.items()}
    if "result-text" in views and len(np.unique(views["result"])) <= min(MOST_CLASSES, len(views["result"]) // 2):
        views["result-classes"] = first_seen_codes(views["result"])
    return Column(name, views)


def _final_readings(events: list[ResultMade]) -> list[ResultMade]:
    """Of a file that several ranks wrote, only the last to read it back is sure to have seen all their writes."""
    turns: Counter[tuple[int, int | None]] = Counter()
    last: dict[tuple[int, int], ResultMade] = {}
    for event in events:
        if event.file is not None:
            turns[event.rank, event.file] += 1
            key = event.file, turns[event.rank, event.file]
            last[key] = max(last.get(key, event), event, key=lambda each: each.time)
    final = set(map(id, last.values()))
    return [event for event in events if event.file is None or id(event) in final]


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
    for event in _final_readings(run.all(ResultMade)):
        named = views.get((event.rank, event.id), {})
        columns = [_column(name, kinds) for name, kinds in named.items() if "result" in kinds]
        for column in columns if event.file is not None else ():
            if column.is_counter:  # a table numbers its own rows, whichever samples they are
                column.views.pop("result-index", None)
        heads = (column.views["result"][:16].tobytes() for column in columns)
        twin = earlier.get(key := (event.id, event.site, event.how, *heads))
        if twin and all(np.array_equal(a.views["result"], b.views["result"]) for a, b in zip(twin.columns, columns)):
            twin.ranks.append(event.rank)
        else:
            pass_id, batch = event.place
            facts = event.name or "", event.how, event.site, event.time, (pass_id, batch)
            earlier[key] = Result(event.id, *facts, [event.rank], columns, event.file is not None)
            found.append(earlier[key])
    return found

"""A channel is one value for each row of an evaluation: a field of the batch, a model's output, or what was sent."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import epochs
from ranktrace_analyzer.derived.ranks.collectives import entries_outside_training
from ranktrace_analyzer.derived.results.evaluated import Evaluated
from ranktrace_analyzer.derived.results.values import Values, values
from ranktrace_analyzer.reading.run import Run, derived

# In the order in which they are believed.
KINDS = ("output", "scored", "field", "top", "ranking", "sent-rows", "input")
MOST_TURNS = 8  # calls or gathers of one batch that are told apart


@dataclass(eq=False)
class Channel:
    kind: str
    name: str
    each: int  # values for each sample; only the first is kept
    table: Values
    starts: np.ndarray
    sizes: np.ndarray

    @functools.cached_property
    def digests(self) -> np.ndarray:
        return self.table.joined(self.starts, self.sizes)[:: self.each]

    def at(self, rows: np.ndarray) -> np.ndarray:
        """A few digests, without the cost of collecting all."""
        wanted = rows * self.each
        piece = np.searchsorted(self._ends, wanted, side="right")
        return self.table.digests[self.starts[piece] + wanted - self._ends[piece] + self.sizes[piece]]

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.sizes)


@derived
def _pieces(run: Run) -> dict[tuple[int, int], list[tuple[str, str, np.ndarray]]]:
    """By an epoch's first pass: each kind and name, with the rank, batch, start and size of its pieces in order."""
    judged = [epoch for epoch in epochs(run) if epoch.phase == "evaluate" and epoch.finished]
    members = pl.DataFrame(
        [(rank, each.id, number) for number, epoch in enumerate(judged) for rank, each in epoch.passes.items()],
        {"rank": pl.Int32, "pass_id": pl.Int32, "epoch": pl.Int32},
        orient="row",
    )
    index = values(run).of_kind(*KINDS).with_columns(pl.col("kind").cast(pl.Enum(KINDS)))
    index = index.join(members, ["rank", "pass_id"])
    sent = pl.col("kind") == "sent-rows"
    senders = entries_outside_training(run).select(
        "rank", owner="collective", source=pl.col("site").hash() ^ pl.col("dtype").hash(1), sent=True
    )
    groups = (
        index.with_columns(sent=sent)
        .join(senders, ["rank", "owner", "sent"], "left")
        .sort("rank", "owner", "batch", "start")
        .group_by("epoch", "kind", "name", "source")
        .agg("rank", "batch", "start", "size", first=pl.col("start").min())
        .sort("epoch", "kind", "first")
    )
    found: dict[tuple[int, int], list[tuple[str, str, np.ndarray]]] = defaultdict(list)
    if len(groups):
        flat = np.stack([groups[name].explode().to_numpy() for name in ("rank", "batch", "start", "size")])
        ends = groups["rank"].list.len().cum_sum().to_list()
        for (number, kind, name), start, end in zip(groups.select("epoch", "kind", "name").rows(), [0, *ends], ends):
            found[judged[number].first.rank, judged[number].first.id].append((kind, name, flat[:, start:end]))
    return found


def _readings(pieces: np.ndarray) -> Iterator[np.ndarray]:
    """The nth piece of every batch, as for two models; then all, as when a look-ahead blurs which batch is whose."""
    opens = np.concatenate([[True], (pieces[:2, 1:] != pieces[:2, :-1]).any(0)])
    if not opens.all():
        turn = np.arange(len(opens)) - np.flatnonzero(opens)[np.cumsum(opens) - 1]
        yield from (pieces[:, turn == nth] for nth in range(min(int(turn.max()) + 1, MOST_TURNS)))
    yield pieces


@derived
def channels(run: Run, rows: Evaluated) -> list[Channel]:
    """Those that have a value, or the same number of values, for every row of every rank."""
    shares = np.bincount(rows.rank)
    found = []
    for kind, name, pieces in _pieces(run).get((rows.epoch.first.rank, rows.epoch.first.id), ()):
        # Rows may have been put back in order before they were sent.
        if kind == "sent-rows" and rows.has_order and not rows.ascending:
            continue
        for rank, _, starts, sizes in _readings(pieces):
            each, rest = divmod(int(sizes.sum()), len(rows))
            if each and not rest and np.array_equal(np.bincount(rank, sizes), shares * each):
                found.append(Channel(kind, name, each, values(run), starts, sizes))
    return found


def follows_batch_rows(run: Run, rows: Evaluated, channel: Channel) -> bool:
    """Whether value r of a batch is known to belong to its row r. A loop may sort a batch before the model sees it."""
    if channel.kind in ("field", "scored", "sent-rows"):
        return channel.kind != "sent-rows"
    # An input is recorded only when it is not one of the batch's own tensors.
    if not any(kind == "input" for kind, _, _ in _pieces(run)[rows.epoch.first.rank, rows.epoch.first.id]):
        return True
    inputs, fields = ([each for each in channels(run, rows) if each.kind == kind] for kind in ("input", "field"))
    return any(np.array_equal(given.digests, field.digests) for given in inputs for field in fields)

"""Whether one index names one sample on every rank, judged by what the indices held."""

from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.loaders.samplers import draws_random_numbers
from ranktrace_analyzer.derived.samples.deliveries import delivered
from ranktrace_analyzer.derived.samples.identity import BY_CONTENT, BY_INDEX, across_ranks, doubt_about
from ranktrace_analyzer.derived.samples.repeats import is_among, repeats_of
from ranktrace_analyzer.derived.samples.spread import Spread, find_spread, is_plainly_unshared
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run, derived

_COMPARED_EPOCHS, _SEARCHED_EPOCHS, _COMPARED_POSITIONS = 4, 2, 100_000
FEWEST_REVISITS = 4  # fewer may agree, or differ, by an accident of the data
DISAGREEING_SHARE = 0.4  # of two ranks' visits to one index; independent orders disagree on nearly all


class Permuted(NamedTuple):
    """Contents that reached several ranks under different indices."""

    epoch: Epoch
    column: str
    spread: Spread
    deliveries: int


class Agreement(NamedTuple):
    epochs: list[Epoch]  # that were compared
    examined: int = 0  # deliveries whose content could have shown a difference
    permuted: Permuted | None = None
    disagreeing: int = 0  # visits by two ranks to one index that gave different things, where one rank's never do
    revisited: int = 0  # all such visits

    @property
    def differs(self) -> bool:
        return self.permuted is not None or self.disagreeing > 0


def _permuted(run: Run, epoch: Epoch, column: str) -> Permuted | None:
    ranks = one_rank_a_replica(run, epoch)
    is_known = pl.col(column) != 0
    rows = delivered(run, epoch, ranks).changed(
        lambda frame: frame.filter(is_known).with_columns(reader="rank"), "rank", "sample", column
    )
    # Padding repeats an index, and that is not what is looked for here.
    indices = repeats_of(rows, pl.col("sample")).again
    if len(indices := indices[indices != -1]):
        again = is_among(pl.col("sample"), indices)
        once = Pieces.holding(run.workers, rows.filter(again).unique(["sample", column], maintain_order=True))
        rows = rows.changed(lambda frame: frame.filter(~again)) + once
    if is_plainly_unshared(rows, column, len(ranks)):
        return None
    spread = find_spread(rows.read(), column, len(ranks))
    if spread is None:
        return None
    if column == "tag" and not (spread.certain and epoch.first.shuffles):  # class labels repeat by nature
        return None
    return Permuted(epoch, column, spread, len(rows))


def _revisits(run: Run, epochs: list[Epoch], column: str) -> tuple[int, int]:
    """`disagreeing` and `revisited`."""
    is_compared = (pl.col("position") < _COMPARED_POSITIONS) & (pl.col(column) != 0)
    visits = pl.concat(
        delivered(run, epoch).collect(lambda frame: frame.filter(is_compared), "rank", "position", column)
        for epoch in epochs
    )
    pairs = (
        visits.sort("position", maintain_order=True)
        .with_columns(
            revisit=pl.col("position") == pl.col("position").shift(),
            same_rank=pl.col("rank") == pl.col("rank").shift(),
            agrees=pl.col(column) == pl.col(column).shift(),
        )
        .filter("revisit")
    )
    home, away = (pairs.filter(same_rank=flag)["agrees"] for flag in (True, False))
    disagreeing = len(away) - int(away.sum())
    is_stable = len(home) >= FEWEST_REVISITS and home.all()
    if is_stable and disagreeing >= max(FEWEST_REVISITS, DISAGREEING_SHARE * len(away)):
        return disagreeing, len(away)
    return 0, len(away)


@derived
def agreement_of(run: Run, loader: Loader) -> Agreement:
    """Of the first epochs whose indices were dealt out to several ranks."""
    # Evaluation passes repeat one another.
    epochs = loader.epochs if loader.phase == "train" else loader.epochs[:1]
    shared = (each for each in epochs if len(each.ranks) > 1 and each.first.info.source == "loader")
    indexed = [each for each in shared if each.length and across_ranks(run, each) is BY_INDEX]
    datasets = [(each.first.roots, each.first.info.view) for each in indexed]
    alike = [each for each, dataset in zip(indexed, datasets) if dataset == datasets[0]][:_COMPARED_EPOCHS]
    if not alike:
        return Agreement([])
    is_random = any(draws_random_numbers(run, epoch) for epoch in alike)
    for column in ("content", "tag") if is_random else ("content",):
        for epoch in alike[:_SEARCHED_EPOCHS]:
            if permuted := _permuted(run, epoch, column):
                return Agreement(alike, permuted=permuted)
        disagreeing, revisited = _revisits(run, alike, column)
        if disagreeing:
            return Agreement(alike, disagreeing=disagreeing, revisited=revisited)
    readable = [epoch for epoch in alike[:_SEARCHED_EPOCHS] if doubt_about(run, epoch, BY_CONTENT) is None]
    return Agreement(alike, sum(each.samples for epoch in readable for each in epoch.passes.values()))

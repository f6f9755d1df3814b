from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.loaders.samplers import claims_of, draws_random_numbers
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.derived.samples.spread import find_spread, repeated_values
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.samples.tables import SHOWN_RANKS, SHOWN_SAMPLES, first_samples_by_rank

_BUILD_ALIKE = "build the dataset alike on every rank: sort file lists, and shuffle and split with one fixed seed"
_COMPARED_EPOCHS, _COMPARED_POSITIONS, _FEWEST_REVISITS = 4, 100_000, 4


def _stale_sampler(epoch: Epoch) -> Finding | None:
    for layer in epoch.first.info["chain"]:
        sized_on, length = layer["settings"].get("sized_on"), epoch.length
        if sized_on is not None and length is not None:
            if sized_on > length or sized_on < length and layer["kind"] == "DistributedSampler":
                return Finding(
                    f"the {layer['kind']} was sized on {count_of(sized_on, 'sample')}, and the dataset has {length:,}",
                    ranks=epoch.ranks,
                    help="make the sampler from the dataset that the loader gets, after any packing or filtering",
                )
        elif layer["package"] not in ("torch", "accelerate"):
            break  # the job's own sampler may use a torch one to draw something other than samples
    return None


def _different_views(run: Run, epoch: Epoch) -> Finding | None:
    by_length: dict[int, list[int]] = {}
    for rank, each in epoch.passes.items():
        by_length.setdefault(each.info["length"] or 0, []).append(rank)
    if len(by_length) > 1:
        rows = {name_ranks(ranks): [count_of(length, "sample")] for length, ranks in list(by_length.items())[:8]}
        message = "the dataset has different lengths on ranks that one distributed sampler shares it among"
        help = f"{_BUILD_ALIKE}. If each rank has its own shard, remove the sampler"
        return Finding(message, ranks=epoch.ranks, evidence=[Table(rows)], help=help)
    if len({each.info["view"] for each in epoch.passes.values()}) > 1:
        message = "ranks hold different subsets or orders of the dataset under one distributed sampler"
        evidence = first_samples_by_rank(run, epoch, epoch.ranks)
        return Finding(message, ranks=epoch.ranks, evidence=[evidence], help=_BUILD_ALIKE)
    return None


def _content_under_other_indices(run: Run, epoch: Epoch, column: str) -> Finding | None:
    ranks = one_rank_a_replica(run, epoch)
    frame = deliveries(run, epoch, "sample", column).filter(pl.col("rank").is_in(ranks), pl.col(column) != 0)
    # Padding repeats an index, and that is not what is looked for here.
    again = pl.col("sample").is_in((repeated_values(frame["sample"] + 1) - 1).implode())
    frame = pl.concat([frame.filter(~again), frame.filter(again).unique(["sample", column], maintain_order=True)])
    spread = find_spread(frame.with_columns(reader="rank"), column, len(ranks))
    # Without a shuffle, a dataset that is one list twice over may put each copy on another rank.
    if spread is None or spread.everything and not epoch.first.shuffles:
        return None
    if column == "tag" and not (spread.certain and epoch.first.shuffles):  # class labels repeat by nature
        return None
    witness = spread.copies.filter(
        pl.col("rank").is_in(spread.copies["rank"].unique().sort().head(SHOWN_RANKS).implode())
    )
    witness = witness.filter(pl.len().over(column) > 1)
    shown = witness[column].unique(maintain_order=True).head(SHOWN_SAMPLES).to_list()
    rows = {
        f"index on rank {rank}": [str(dict(own.select(column, "sample").iter_rows()).get(key, "-")) for key in shown]
        for (rank,), own in witness.filter(pl.col(column).is_in(shown))
        .sort("rank")
        .group_by("rank", maintain_order=True)
    }
    count = spread.copies[column].n_unique()
    return Finding(
        f"ranks hold the dataset in different orders: {count_of(count, 'sample')} reached several ranks under "
        "different indices",
        severity="error" if spread.certain else "warning",
        ranks=spread.copies["rank"].unique().to_list(),
        count=count,
        evidence=[Table(rows, caption="(each column is one content)")],
        notes=[f"the indices look right, but {len(frame):,} of them gave only {len(frame) - spread.extra:,} samples"],
        help=_BUILD_ALIKE,
    )


def _index_with_other_content(run: Run, epochs: list[Epoch], column: str) -> tuple[Finding | None, int]:
    """An index that gives one thing again on one rank, and another on another. Also, how many ranks agree on."""
    frames = [deliveries(run, epoch, "position", column) for epoch in epochs]
    visits = pl.concat(each.filter(pl.col("position") < _COMPARED_POSITIONS, pl.col(column) != 0) for each in frames)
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
    is_stable = len(home) >= _FEWEST_REVISITS and home.all()
    if is_stable and len(away) - away.sum() >= max(_FEWEST_REVISITS, 0.4 * len(away)):
        message = (
            f"one index names different samples on different ranks, in {len(away) - away.sum():,} of {len(away):,} "
        )
        help = f"{_BUILD_ALIKE}. If each rank has its own shard, remove the sampler: it reads only part of each"
        return Finding(f"{message}comparisons", ranks=epochs[0].ranks, help=help), 0
    return None, len(away) if away.all() else 0


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    first = loader.epochs[0]
    shared = [each for each in loader.epochs if len(each.ranks) > 1 and claims_of(run, each).splits and each.length]
    # Evaluation passes repeat one another.
    shared = shared if loader.phase == "train" else shared[:1]
    found = [(first, _stale_sampler(first)), *((epoch, _different_views(run, epoch)) for epoch in shared)]
    indexed = [epoch for epoch in shared if tally_of(run, epoch) and epoch.first.info["source"] == "loader"]
    alike = [each for each in indexed if each.first.roots == indexed[0].first.roots]
    alike = [each for each in alike if each.first.info["view"] == alike[0].first.info["view"]][:_COMPARED_EPOCHS]
    is_random = any(draws_random_numbers(run, epoch) for epoch in alike)
    agreed = 0
    for column in ("content", "tag") if is_random else ("content",):
        if alike and not any(finding for _, finding in found):
            found += [(epoch, _content_under_other_indices(run, epoch, column)) for epoch in alike[:2]]
            finding, count = _index_with_other_content(run, alike, column)
            found, agreed = [*found, (alike[0], finding)], max(agreed, count)
    for epoch, finding in found:
        if finding:
            finding.dataset, finding.where = loader.name, epoch.where
            yield finding
            return
    if shared:
        compared = f", and agree on the {count_of(agreed, 'index', 'indices')} that two of them read" if agreed else ""
        yield Verified(f"all ranks hold {count_of(shared[0].length or 0, f'{loader.name} sample')}{compared}")
        if is_random and not agreed:
            yield Skipped(f"fetching {loader.name} samples is random, so their contents cannot be compared")


@rule
def dataset_mismatch(run: Run) -> Iterator[Outcome]:
    """One index names different samples on different ranks.

    ## What it checks

    A distributed sampler deals out indices, and assumes that every rank holds the same dataset. The rule compares the
    ranks' lengths and subsets, and looks for content that reaches several ranks under different indices, more often
    than the dataset's own duplicates would. It also fires when a sampler was sized on another dataset.

    ## Usual causes

    - Records are shuffled or split with no seed, or with a seed a rank.
    - A file list comes from `os.listdir`, `glob` or a `set`, whose order differs between processes.
    - The sampler was made before the dataset was packed or filtered.

    ## How to fix it

    Sort file lists, and shuffle and split with one fixed seed. Make the sampler last.

    ## What it leaves alone

    Data that is already sharded by rank and has no distributed sampler; a dataset's own duplicates.
    """
    outcomes = [outcome for loader in used_loaders(run) for outcome in _judge(run, loader)]
    yield from outcomes or [Skipped("no distributed sampler shares an indexed dataset among ranks")]

from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.derived.samples.agreement import Permuted, agreement_of
from ranktrace_analyzer.derived.samples.identity import BY_CONTENT, doubt_about
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.samples.tables import SHOWN_RANKS, SHOWN_SAMPLES, first_samples_by_rank, unmatchable

_BUILD_ALIKE = "build the dataset alike on every rank: sort file lists, and shuffle and split with one fixed seed"


def _stale_sampler(epoch: Epoch) -> Finding | None:
    for layer in epoch.first.info.chain:
        sized_on, length = layer.settings.get("sized_on"), epoch.length
        if sized_on is not None and length is not None:
            if sized_on > length or (sized_on < length and "DistributedSampler" in (layer.kind, *layer.bases)):
                return Finding(
                    f"the {layer.kind} was sized on {count_of(sized_on, 'sample')}, and the dataset has {length:,}",
                    ranks=epoch.ranks,
                    help="make the sampler from the dataset that the loader gets, after any packing or filtering",
                )
        elif not layer.known:
            break  # the job's own sampler may use a torch one to draw something other than samples
    return None


def _different_views(run: Run, epoch: Epoch) -> Finding | None:
    by_length: dict[int, list[int]] = {}
    for rank, each in epoch.passes.items():
        by_length.setdefault(each.info.length or 0, []).append(rank)
    if len(by_length) > 1:
        rows = {name_ranks(ranks): [count_of(length, "sample")] for length, ranks in list(by_length.items())[:8]}
        message = "the dataset has different lengths on ranks that one distributed sampler shares it among"
        help = f"{_BUILD_ALIKE}. If each rank has its own shard, remove the sampler"
        return Finding(message, ranks=epoch.ranks, evidence=[Table(rows)], help=help)
    if len({each.info.view for each in epoch.passes.values()}) > 1:
        message = "ranks hold different subsets or orders of the dataset under one distributed sampler"
        evidence = first_samples_by_rank(run, epoch, epoch.ranks)
        return Finding(message, ranks=epoch.ranks, evidence=[evidence], help=_BUILD_ALIKE)
    return None


def _different_orders(permuted: Permuted) -> Finding:
    _, column, spread, delivered = permuted
    ranks = spread.copies["rank"].unique().sort()
    witness = spread.copies.filter(pl.col("rank").is_in(ranks.head(SHOWN_RANKS).implode()))
    witness = witness.filter(pl.len().over(column) > 1)
    shown = witness[column].unique(maintain_order=True).head(SHOWN_SAMPLES).to_list()
    rows = {}
    for (rank,), own in witness.filter(pl.col(column).is_in(shown)).sort("rank").group_by("rank", maintain_order=True):
        indices = dict(own.select(column, "sample").iter_rows())
        rows[f"index on rank {rank}"] = [str(indices.get(key, "-")) for key in shown]
    count = spread.copies[column].n_unique()
    return Finding(
        f"ranks hold the dataset in different orders: {count_of(count, 'sample')} reached several ranks under "
        "different indices",
        severity="error" if spread.certain else "warning",
        ranks=ranks.to_list(),
        count=count,
        evidence=[Table(rows, caption="(each column is one content)")],
        notes=[f"the indices look right, but {delivered:,} of them gave only {delivered - spread.extra:,} samples"],
        help=_BUILD_ALIKE,
    )


def _by_contents(run: Run, loader: Loader) -> Outcome:
    agreement = agreement_of(run, loader)
    if permuted := agreement.permuted:
        # Without a shuffle, a dataset that is one list twice over may put each copy on another rank.
        if permuted.spread.everything and not permuted.epoch.first.shuffles:
            return Skipped(
                f"every {loader.name} sample comes on several ranks, as if it were listed twice", loader.name
            )
        return _placed(_different_orders(permuted), permuted.epoch)
    if agreement.disagreeing:
        compared = f"{agreement.disagreeing:,} of {agreement.revisited:,} comparisons"
        help = f"{_BUILD_ALIKE}. If each rank has its own shard, remove the sampler: it reads only part of each"
        finding = Finding(f"one index names different samples on different ranks, in {compared}", help=help)
        finding.ranks = agreement.epochs[0].ranks
        return _placed(finding, agreement.epochs[0])
    if not agreement.epochs:
        return Skipped(f"only one rank draws {loader.name} indices, so the ranks' cannot be compared", loader.name)
    if not agreement.examined:
        return unmatchable(run, loader, doubt_about(run, agreement.epochs[0], BY_CONTENT) or "random")
    samples = count_of(agreement.epochs[0].length or 0, "sample")
    total = sum(each.samples for epoch in loader.epochs for each in epoch.passes.values())
    statement = f"all ranks hold {samples}, and their contents show no other order"
    return Verified(
        statement, loader.name, agreement.examined, total, "sampled" if agreement.examined < total else "observed"
    )


def _placed(finding: Finding, epoch: Epoch) -> Finding:
    finding.dataset, finding.where = epoch.loader.name, epoch.where
    return finding


def _judge(run: Run, loader: Loader) -> Outcome:
    if finding := _stale_sampler(loader.epochs[0]):
        return _placed(finding, loader.epochs[0])
    shared = [each for each in loader.epochs if len(each.ranks) > 1 and sampling_of(run, each).splits and each.length]
    for epoch in shared if loader.phase == "train" else shared[:1]:  # evaluation passes repeat one another
        if finding := _different_views(run, epoch):
            return _placed(finding, epoch)
    if not shared:
        return Inapplicable(f"no sampler of the {loader.name} loader says that it deals indices to ranks", loader.name)
    return _by_contents(run, loader)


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
    yield from (_judge(run, loader) for loader in used_loaders(run))

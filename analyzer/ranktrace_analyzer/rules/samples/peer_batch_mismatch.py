from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, used_loaders
from ranktrace_analyzer.derived.loaders.layout import Layout, broadcast_counts, layout_of
from ranktrace_analyzer.derived.samples.deliveries import delivered, has_indices, place_of
from ranktrace_analyzer.derived.samples.identity import BY_CONTENT, doubt_about
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.samples.stale_broadcasts import stale_broadcast
from ranktrace_analyzer.rules.samples.tables import first_samples_by_rank


def _batches_are_replaced(run: Run, epoch: Epoch, layout: Layout, rank: int) -> bool:
    """Whether a rank receives a broadcast for most batches. Sequence-parallel peers may gather theirs instead."""
    own = epoch.passes[rank]
    pattern = "broadcast|gather" if layout.slices_sequences else "broadcast"
    entered = run.with_rank(rank, "collectives").table("collectives", "pass_id", "batch", "step", "op")
    entered = entered.filter(rank=rank, pass_id=own.id)
    # Under prefetching, the last broadcasts of a pass all name its last batch.
    return 2 * entered.filter(pl.col("op").str.contains(pattern)).n_unique(["batch", "step"]) > own.batches


def _digests(frame: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Those of the parts of a batch add up to that of the whole."""
    return frame.group_by("rank", "batch").agg(pl.struct("slot", name).hash().sum().alias(name) for name in columns)


def _differing(digests: pl.DataFrame, columns: list[str], replica_of: dict[int, int]) -> tuple[int, pl.DataFrame]:
    """How many batches several peers got, and those on which they differ."""
    batches = (
        digests.group_by("rank", "batch")
        .sum()
        .with_columns(replica=pl.col("rank").replace_strict(replica_of, return_dtype=pl.Int64))
        .group_by("replica", "batch")
        .agg(pl.col(columns).n_unique(), peers=pl.col("rank").sort())
        .filter(pl.col("peers").list.len() > 1)
    )
    return len(batches), batches.filter(pl.any_horizontal(pl.col(columns) > 1))


def _compare(run: Run, epoch: Epoch, layout: Layout) -> tuple[Finding | None, int]:
    """The first mismatch, and how many batches were compared."""
    indexed, alike = has_indices(run, epoch), not layout.slices_sequences and not layout.has_stages
    columns = ["sample"] if indexed else []
    if alike and (indexed or (run.has_values and doubt_about(run, epoch, BY_CONTENT) != "unreadable")):
        columns.append("content")
    if not columns:
        return None, 0
    replica_of = layout.replica_of
    by_batch = delivered(run, epoch).partitioned(
        pl.col("batch"), "rank", "batch", "slot", *columns, change=lambda frame: _digests(frame, columns)
    )
    counts, parts = zip(*by_batch.map(lambda frame: _differing(frame, columns, replica_of)))
    compared, differing = sum(counts), pl.concat(parts).sort("batch", "replica")
    for column in columns:
        if len(wrong := differing.filter(pl.col(column) > 1)):
            peers, batch = wrong["peers"][0].to_list(), wrong["batch"][0]
            if _batches_are_replaced(run, epoch, layout, peers[-1]):
                return None, 0
            same_indices = indexed and column == "content"
            what = "the same indices with different contents" if same_indices else "different samples"
            help = "seed augmentation by the data-parallel rank, and not the global rank"
            share = "were assumed to share" if layout.assumed else "must share"
            return Finding(
                f"model-parallel peers got {what} in {len(wrong):,} of {count_of(compared, 'batch')}",
                severity="warning" if layout.assumed or same_indices else "error",
                ranks=wrong["peers"].explode().unique().to_list(),
                dataset=epoch.loader.name,
                count=len(wrong),
                where=place_of(run, epoch, peers[0], batch),
                evidence=[first_samples_by_rank(run, epoch, peers, batch)],
                notes=[f"{name_ranks(peers)} {share} one batch, according to {layout.source}"],
                help=help if same_indices else "give the sampler the data-parallel rank and size, and not the world's",
            ), compared
    return None, compared


def _judge(run: Run, loader: Loader) -> Outcome:
    if finding := stale_broadcast(run, loader):
        return finding
    name, compared, total = loader.name, 0, 0
    for epoch in loader.epochs:
        layout = layout_of(run, epoch)
        groups = [group for group in layout.groups(epoch.ranks) if len(group) > 1]
        if groups:
            finding, count = _compare(run, epoch, layout)
            if finding:
                return finding
            compared += count
            total += sum(max(epoch.passes[rank].batches for rank in group) for group in groups)
    if compared:
        return Verified(
            f"model-parallel peers got the same samples in {count_of(compared, 'batch')}", name, compared, total
        )
    if total or len(broadcast_counts(run)):
        return Skipped(
            f"the peers' {name} batches are broadcast, sliced or unreadable, so they were not compared", name
        )
    return Inapplicable("no model-parallel peers were seen", name)


@rule
def peer_batch_mismatch(run: Run) -> Iterator[Outcome]:
    """Ranks that hold parts of one model were given different batches.

    ## What it checks

    Tensor-, pipeline- and context-parallel peers must get the same samples at each step. The peers come from a
    device mesh, from pipeline stages, from Megatron's or DeepSpeed's groups, from the slices or broadcasts that the
    models are given, or from `--layout`. A peer that is sent its batches must not train on an old one.

    ## Usual causes

    - `DistributedSampler(dataset)` shards over the whole world, and not over the data-parallel dimension.
    - Shuffling or augmentation is seeded by the global rank.

    ## How to fix it

    Pass `num_replicas=mesh["dp"].size()` and `rank=mesh.get_local_rank("dp")` to the sampler.

    ## What it leaves alone

    A broadcast that replaces the batch; context-parallel slices of one row.
    """
    yield from (_judge(run, loader) for loader in used_loaders(run))

from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch, used_loaders
from ranktrace_analyzer.derived.loaders.layout import Layout, layout_of
from ranktrace_analyzer.derived.samples.deliveries import deliveries, has_indices, place_of
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.samples.tables import first_samples_by_rank


def _batches_are_replaced(run: Run, epoch: Epoch, layout: Layout, rank: int) -> bool:
    """Whether a rank receives a broadcast for most batches. Sequence-parallel peers may gather theirs instead."""
    own = epoch.passes[rank]
    pattern = "broadcast|gather" if layout.slices_sequences else "broadcast"
    entered = run.table("collectives", "pass_id", "batch", "op").filter(rank=rank, pass_id=own.id)
    return 2 * entered.filter(pl.col("op").str.contains(pattern))["batch"].n_unique() > own.batches


def _compare(run: Run, epoch: Epoch, layout: Layout) -> tuple[Finding | None, int]:
    """The first mismatch, and how many batches were compared."""
    indexed, alike = has_indices(run, epoch), not layout.slices_sequences and not layout.has_stages
    columns = ["sample"] * indexed + ["content"] * alike
    if not columns or not (indexed or run.has_values):
        return None, 0
    batches = (
        deliveries(run, epoch, "batch", "slot", *columns)
        .group_by("rank", "batch")
        .agg(pl.struct("slot", name).hash().sum().alias(name) for name in columns)
        .with_columns(replica=pl.col("rank").replace_strict(layout.replica_of))
        .group_by("replica", "batch")
        .agg(pl.col(columns).n_unique(), peers=pl.col("rank").sort())
        .filter(pl.col("peers").list.len() > 1)
        .sort("batch", "replica")
    )
    for column in columns:
        if len(wrong := batches.filter(pl.col(column) > 1)):
            peers, batch = wrong["peers"][0].to_list(), wrong["batch"][0]
            if _batches_are_replaced(run, epoch, layout, peers[-1]):
                return None, 0
            same_indices = indexed and column == "content"
            what = "the same indices with different contents" if same_indices else "different samples"
            help = "seed augmentation by the data-parallel rank, and not the global rank"
            return Finding(
                f"model-parallel peers got {what} in {len(wrong):,} of {count_of(len(batches), 'batch')}",
                severity="warning" if layout.assumed or same_indices else "error",
                ranks=wrong["peers"].explode().unique().to_list(),
                dataset=epoch.loader.name,
                count=len(wrong),
                where=place_of(run, epoch, peers[0], batch),
                evidence=[first_samples_by_rank(run, epoch, peers, batch)],
                notes=[f"{name_ranks(peers)} hold parts of one model, according to {layout.source}"],
                help=help if same_indices else "give the sampler the data-parallel rank and size, and not the world's",
            ), len(batches)
    return None, len(batches)


@rule
def peer_batch_mismatch(run: Run) -> Iterator[Outcome]:
    """Ranks that hold parts of one model were given different batches.

    ## What it checks

    Tensor-, pipeline- and context-parallel peers must get the same samples at each step. The peers come from the
    device mesh, from the model's process group, or from `--layout`.

    ## Usual causes

    - `DistributedSampler(dataset)` shards over the whole world, and not over the data-parallel dimension.
    - Shuffling or augmentation is seeded by the global rank.

    ## How to fix it

    Pass `num_replicas=mesh["dp"].size()` and `rank=mesh.get_local_rank("dp")` to the sampler.

    ## What it leaves alone

    A broadcast that replaces the batch; context-parallel slices of one row.
    """
    has_peers = False
    for loader in used_loaders(run):
        compared = 0
        for epoch in loader.epochs:
            layout = layout_of(run, epoch)
            if len(layout.groups(epoch.ranks)) < len(epoch.ranks):
                has_peers = True
                finding, count = _compare(run, epoch, layout)
                compared += count
                if finding:
                    yield finding
                    break
        else:
            if compared:
                yield Verified(f"model-parallel peers got the same samples in all {compared:,} {loader.name} batches")
            elif has_peers:
                yield Skipped(f"the peers' {loader.name} batches are broadcast or sliced, so they need not agree")
    if not has_peers:
        yield Skipped(
            "needs more than one rank" if run.world == 1 else "no model-parallel peers seen; --layout names any"
        )

"""For `duplicate-samples`: the ways in which samples come to be repeated, and what to say of each."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from ranktrace_analyzer.derived.loaders.by_pass import Spans, looked_up, store_by_pass
from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.loaders.samplers import claimed_ranks, sampling_of
from ranktrace_analyzer.derived.samples.deliveries import delivered, deliveries, delivery_spans
from ranktrace_analyzer.derived.samples.identity import by_value
from ranktrace_analyzer.derived.samples.spread import (
    Spread,
    find_in_first_round,
    find_spread,
    hides_sharing,
    is_plainly_unshared,
    may_only_start_over,
)
from ranktrace_analyzer.derived.tokens.strips import strips_of
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.attempts import CLAIMED_WORLD
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.rules.samples.tables import SHOWN_RANKS, SHOWN_SAMPLES, sample_names

FEWEST_ALIKE = 8  # a smoke test may train on a few copies of one sample
NEARLY_ALL = 0.9  # of the deliveries; a few records may have the keys that the rest lack
_WORKER_SLOTS = 2**12  # a reader is rank * _WORKER_SLOTS + worker
_ONE_SEED = "use one seed on every rank; the sampler gives each its share of one permutation"


class Cause(NamedTuple):
    says: str
    help: str
    is_setting: bool = False  # the samplers' own settings are wrong, whatever they are meant to do


def _seeds_differ(epoch: Epoch, ranks: list[int]) -> bool:
    return len({epoch.passes[rank].setting("seed") for rank in ranks}) > 1


def index_cause(run: Run, epoch: Epoch, ranks: list[int], mirrored: list[list[int]]) -> Cause:
    sampling, places = sampling_of(run, epoch), claimed_ranks(epoch, ranks)
    if sampling.splits and None not in places and len(set(places)) < len(places):
        place = Counter(places).most_common(1)[0][0]
        twins = [rank for rank, own in zip(ranks, places) if own == place]
        help = "give the sampler the global rank, `dist.get_rank()`, and not LOCAL_RANK"
        return Cause(f"the samplers of {name_ranks(twins)} each act as rank {place}", help, True)
    if sampling.splits and _seeds_differ(epoch, ranks):
        return Cause("each rank shuffles with its own seed", _ONE_SEED, not sampling.custom and not sampling.replaces)
    if sampling.replaces and mirrored:
        return Cause("the ranks draw with one seed", "with replacement, give each rank's sampler its own generator")
    if sampling.splits and len({epoch.passes[rank].setting("epoch") for rank in ranks}) > 1:
        return Cause("the ranks' samplers are at different epochs", "call `set_epoch` on every rank", True)
    if sampling.splits or sampling.custom:
        return Cause(
            f"{sampling.sampler} gives ranks overlapping shares", f"check how it uses the rank, and {_ONE_SEED}"
        )
    if len({epoch.passes[rank].info.view for rank in ranks}) > 1:
        return Cause(
            "the ranks' subsets overlap", "shuffle with one seed on every rank before taking each rank's share"
        )
    if epoch.first.setting(*CLAIMED_WORLD) == 1:
        help = "make the sampler after `init_process_group`, with the number of data-parallel ranks"
        return Cause("the sampler was made for one replica", help)
    help = "pass `sampler=DistributedSampler(dataset)`"
    if "accelerate" in run.info.versions:
        help = f"use the loader that `accelerator.prepare` returns, or {help}"
    return Cause("the loader has no distributed sampler", help)


def _commonest(values: pl.Series) -> tuple[int, int]:
    """A value that fills nearly all of a column, if any does, and how often it occurs."""
    candidate = values.gather_every(max(1, len(values) // 101)).mode().min()
    return int(candidate or 0), int((values == candidate).sum()) if candidate else 0  # type: ignore[arg-type]


def across_rounds(run: Run, epoch: Epoch) -> Skipped | None:
    """Where the first round of an endless sampler, or of a stream that loops, cannot be told from the next."""
    name = epoch.loader.name
    shared = f"some {name} samples went to several readers"
    if run.window is not None and epoch.first.info.skipped:
        return Skipped(f"{shared}, and these steps may lie across two rounds of the data", name)
    if run.has_lost_steps:
        return Skipped(f"{shared}, and a gap in the recording hides where the first round of the data ends", name)
    return None


def _may_be_one_content(rows: Pieces) -> bool:
    """Each delivery of another content makes at most two changes from one content to the next."""
    content = pl.col("content")
    return (
        rows.total(content != 0) > 0 and rows.total(content != content.shift()) <= 2 * (1 - NEARLY_ALL) * len(rows) + 1
    )


def one_content(run: Run, epoch: Epoch) -> Finding | None:
    if not _may_be_one_content(delivered(run, epoch)):
        return None
    frame = deliveries(run, epoch, "batch", "slot", "sample", "content", "tag")
    content, copies = _commonest(frame["content"])
    # With no loader, one input at every step is full-batch training.
    if copies < max(FEWEST_ALIKE, NEARLY_ALL * len(frame)) or epoch.first.info.source == "model":
        return None
    alike = frame.filter(content=content)
    indexed = alike["sample"].min() != -1
    count = alike["sample"].n_unique() if indexed else copies
    # What tells the samples apart may lie in their text or scalars. Then only the tokens made of them can decide.
    rows = (
        run.with_rank(epoch.first.rank, "sequences")
        .read("sequences", "pass_id", "digest")
        .filter(rank=epoch.first.rank, pass_id=epoch.first.id)["digest"]
    )
    if len(rows) and alike["tag"].n_unique() > 1 and _commonest(rows)[1] < NEARLY_ALL * len(rows):
        return None
    if count < FEWEST_ALIKE or (not len(rows) and 2 * alike["tag"].n_unique() > count):
        return None
    rank, batch, slot = alike.select("rank", "batch", "slot").row(0)
    total = frame["sample"].n_unique() if indexed else len(frame)
    return Finding(
        f"{count:,} of {count_of(total, 'sample')} have one and the same content",
        ranks=epoch.ranks,
        samples=alike["sample"],
        count=count,
        evidence=[*strips_of(run, rank, epoch.passes[rank].id, batch, slot)[:1]] if len(rows) else [],
        help="records may lack the keys that the dataset reads, or `__getitem__` may ignore its index or reuse one "
        "buffer",
        follows=("answer-truncated",),
    )


@derived
def _worker_spans(run: Run) -> Spans:
    return store_by_pass(run, "batches", "pass_id", "batch", "worker")


def _readers(run: Run, epoch: Epoch, ranks: list[int]) -> Pieces:
    """Each delivery with its reader: a rank, or in a stream one of a rank's workers."""
    info, identity, rows = epoch.first.info, by_value(run, epoch), delivered(run, epoch, ranks)
    is_judged = identity.key != 0
    if info.source == "dispatch" or any(layer.pads_stream for layer in info.chain):  # the last step is padded
        last = {rank: spans[-1].last_batch for (rank, _), spans in delivery_spans(run, epoch).items() if spans}
        is_judged &= pl.col("batch") < pl.col("rank").replace_strict(last, return_dtype=pl.Int32)
    workers = {}
    if info.stream and info.workers > 1:
        workers = {key: _worker_spans(run).get(key, []) for key in delivery_spans(run, epoch)}

    def with_reader(frame: pl.DataFrame) -> pl.DataFrame:
        frame = frame.filter(is_judged)
        worker = looked_up(workers, frame, ["batch"], pl.DataFrame(schema={"worker": pl.Int32}))["worker"]
        reader = pl.col("rank") * _WORKER_SLOTS + worker.fill_null(0).clip(0)
        return frame.select("rank", "sample", content=identity.key, reader=reader)

    return rows.changed(with_reader, "rank", "pass_id", "batch", "sample", *identity.columns)


def _content_cause(run: Run, epoch: Epoch, spread: Spread, by_rank: bool, by_worker: bool) -> Cause:
    split = "split it with `split_dataset_by_node`, or keep only each rank's share in `__iter__`"
    workers = "in `__iter__`, keep only the share of `torch.utils.data.get_worker_info().id`"
    if epoch.first.info.source == "model" and spread.mirrored:
        help = "give each rank its own share of one order, as in `order[rank::world]`, or seed random draws by rank"
        return Cause("the ranks draw their batches alike", help)
    if epoch.first.info.source == "model":
        help = "shuffle with one seed on every rank, and give each its own share, as in `order[rank::world]`"
        return Cause("the ranks go through the same data, each in its own order", help)
    if not by_rank:
        return Cause("the stream is not split by worker", workers)
    if not epoch.first.info.stream:
        help = "build the dataset alike on every rank, and then give each rank its own part of it"
        return Cause("the ranks' datasets overlap, or are in different orders", help)
    if not spread.mirrored and not spread.everything:
        if _seeds_differ(epoch, epoch.ranks):
            return Cause("each rank shuffles the stream with its own seed before it is split", "use one shuffle seed")
        return Cause("the ranks' shares of the stream overlap", f"shuffle with one seed on every rank, then {split}")
    if by_worker:
        return Cause("the stream is split neither by rank nor by worker", f"{split}; and {workers}")
    return Cause("the stream is not split by rank", split)


def _all_went_to_several(frame: pl.DataFrame) -> bool:
    """And to each only once, which a dataset's own duplicates would not."""
    if 2 * frame["content"].n_unique() > len(frame):
        return False
    groups = frame.group_by("content").agg(copies=pl.len(), readers=pl.col("reader").n_unique())
    return bool(((groups["copies"] == groups["readers"]) & (groups["readers"] > 1)).all())


def _why_undecided(epoch: Epoch, frame: pl.DataFrame, readers: int) -> Skipped | None:
    name = epoch.loader.name
    if _all_went_to_several(frame):
        return Skipped(f"every {name} sample went to several readers, and they are too few to tell why", name)
    if frame["content"].n_unique() <= len(frame) / 2 and hides_sharing(frame, "content"):
        return Skipped(f"most {name} samples went to several readers, in no pattern that tells why", name)
    if epoch.finished and may_only_start_over(frame, "content", readers):
        return Skipped(f"some {name} samples went to several readers, and the stream may only have begun again", name)
    return None


def repeats_by_content(run: Run, epoch: Epoch) -> Outcome | None:
    # Every rank may evaluate everything, but not twice.
    read = _readers(run, epoch, one_rank_a_replica(run, epoch) if epoch.phase == "train" else [epoch.first.rank])
    name, readers = epoch.loader.name, read.collect(pl.DataFrame.unique, "reader")["reader"].n_unique()
    if readers < 2 or is_plainly_unshared(read, "content", readers):
        return None
    frame = read.read()
    spread = find_spread(frame, "content", readers, _seeds_differ(epoch, epoch.ranks))
    is_partial = spread is None
    if spread is None and frame["content"].n_unique() <= len(frame) / 2:
        spread = find_in_first_round(frame, "content", readers)
    if spread is None:
        return _why_undecided(epoch, frame, readers)
    if sampling_of(run, epoch).repeats:
        return Inapplicable(f"the {name} loader's sampler is set to repeat samples", name)
    may_loop = epoch.first.info.stream and not spread.mirrored and not _seeds_differ(epoch, epoch.ranks)
    if may_loop and (skipped := across_rounds(run, epoch)):
        return skipped
    groups = spread.copies.group_by("content").agg(pl.col("rank", "reader").n_unique())
    by_rank, by_worker = (
        2 * flags.sum() > len(groups) for flags in (groups["rank"] > 1, groups["reader"] > groups["rank"])
    )
    cause = _content_cause(run, epoch, spread, by_rank, by_worker)
    letters: dict[int, str] = {}
    rows = {}
    for reader in spread.copies["reader"].unique().sort().head(SHOWN_RANKS):
        rank, worker = divmod(reader, _WORKER_SLOTS)
        own = frame.filter(reader=reader).head(SHOWN_SAMPLES).with_columns(sample=-1)
        label = f"rank {rank}, worker {worker}" if epoch.first.info.workers > 1 else f"rank {rank}"
        rows[label] = sample_names(own, letters)
    repeats = f"{spread.extra:,} of {len(frame):,} deliveries are repeats"
    return Finding(
        f"{count_of(len(groups), 'sample')} went to more than one {'rank' if by_rank else 'worker'} in {epoch.label}: "
        f"{cause.says}",
        severity="error" if spread.certain else "warning",
        ranks=spread.copies["rank"].unique().to_list(),
        count=len(groups),
        evidence=[Table(rows, caption="(a letter stands for one content)")],
        notes=[f"{repeats}, before any reader began to repeat its own" if is_partial else repeats],
        help=cause.help,
        follows=("dataset-mismatch",),
    )

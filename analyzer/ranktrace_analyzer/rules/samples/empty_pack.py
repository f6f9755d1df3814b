import dataclasses
import re
from collections.abc import Iterator

import polars as pl

from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.loaders.epochs import Epoch, epoch_of_pass, epochs, used_loaders
from ranktrace_analyzer.derived.loaders.layout import CLAIMED_WORLD
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.loaders.samplers import claims_of
from ranktrace_analyzer.derived.ranks.failures import Failure, fatal_failures, frame_name
from ranktrace_analyzer.derived.samples.deliveries import deliveries, place_of
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import Offenders

_PLAN = re.compile(r"batch|pack|bin|plan|step|bucket|group", re.IGNORECASE)
_SMALL_DATA = "use more data, fewer ranks or a smaller batch, or keep a short last step by dealing it out to the ranks"


def _empty_plan(failure: Failure) -> tuple[str, Table, str] | None:
    """A sampler and an empty list of batches among the failing frames' locals: its description, settings and line."""
    for frame in reversed(failure.origin["frames"]):
        local = frame.get("locals", {})
        for sampler in (each for each in local.values() if each.get("sampler")):
            attributes = sampler.get("attributes", {})
            lists = {name: each.get("length") for name, each in (local | attributes).items() if each["type"] != "str"}
            empty = [name for name, length in lists.items() if length == 0 and _PLAN.search(name)]
            samples = max((each.get("length", 0) for each in attributes.values() if each["type"] != "str"), default=0)
            if empty and samples:
                settings = {name: str(each["value"]) for name, each in attributes.items() if "value" in each}
                settings.pop("rank", None)
                rows = {sampler["type"]: [f"{name}={value}" for name, value in settings.items()][:8], empty[0]: ["[]"]}
                return (
                    f"{sampler['type']} planned 0 batches for {count_of(samples, 'sample')}",
                    Table(rows),
                    frame_name(frame),
                )
    return None


def _planned_nothing(run: Run) -> Iterator[Finding]:
    plans = {failure.rank: plan for failure in fatal_failures(run) if (plan := _empty_plan(failure))}
    if plans:
        message, settings, line = next(iter(plans.values()))
        yield Finding(
            f"{message} on {count_of(run.world, 'rank')}",
            ranks=[rank for rank in plans if rank is not None],
            where=line,
            evidence=[settings],
            notes=["the crash comes from using this empty plan; catching it would leave an epoch with no step"],
            help=_SMALL_DATA,
        )


def _yielded_nothing(run: Run, epoch: Epoch, each: Pass) -> bool:
    if (
        not each.finished
        or each.batches
        or each.failed_batches
        or each.info["length"] == 0
        or each.setting("listed") == 0
    ):
        return False
    # Unpadded evaluation may leave a rank out.
    evaluates = any(loader.phase == "evaluate" and loader.first.roots == each.roots for loader in used_loaders(run))
    if epoch.phase != "train" and evaluates and each.info["site"] in {own.site for own in used_loaders(run)}:
        return False
    if epoch.phase == "evaluate" or claims_of(run, epoch).resumed:
        return False
    return not (each.info["stream"] and any(peer.joined for peer in epoch.passes.values()))


def _empty_loaders(run: Run) -> Iterator[Finding]:
    reported = set()
    for epoch in epochs(run):
        empty = [each for each in epoch.passes.values() if _yielded_nothing(run, epoch, each)]
        if not empty or epoch.loader.site in reported:
            continue
        reported.add(epoch.loader.site)
        first, claims = empty[0], claims_of(run, epoch)
        length, size = first.info["length"], first.info["batch_size"]
        notes, help = [], _SMALL_DATA
        if length is None:
            help = "a one-shot iterator is used up after one epoch, and a stream with few shards leaves ranks empty"
        elif claims.drops_last and size:
            shares = first.setting(*CLAIMED_WORLD) or 1
            notes = [f"each rank's share is {length // shares:,}, the batch size is {size}, and drop_last is on"]
        yield Finding(
            f"the loader yields no batch on {name_ranks(each.rank for each in empty)}"
            + (f", though its dataset has {count_of(length, 'sample')}" if length else ""),
            severity="error" if length else "warning",
            ranks=[each.rank for each in empty],
            dataset=None if epoch.phase == "unused" else epoch.loader.name,
            where=epoch.loader.site,
            notes=notes,
            help=help,
        )


def _empty_parts(run: Run, empty: pl.DataFrame, noun: str, help: str) -> Iterator[Finding]:
    """`empty` has rank, pass_id and batch, and `slot` if it names rows and not whole batches."""
    by_epoch: dict[Epoch, list[pl.DataFrame]] = {}
    for (rank, pass_id), own in empty.partition_by("rank", "pass_id", as_dict=True).items():
        if epoch := epoch_of_pass(run).get((rank, pass_id)):
            by_epoch.setdefault(epoch, []).append(own)
    for loader in used_loaders(run):
        if faulty := {epoch: pl.concat(by_epoch[epoch]) for epoch in loader.epochs if epoch in by_epoch}:
            keys = [name for name in ("rank", "batch", "slot") if name in empty.columns]
            held = [
                deliveries(run, epoch, "batch", "slot", "sample").join(own, keys, "semi")
                for epoch, own in faulty.items()
            ]
            epoch, first = next(iter(faulty.items()))
            every = pl.concat(faulty.values())
            yield Finding(
                f"{count_of(len(every), noun)} had nothing in {'it' if len(every) == 1 else 'them'}",
                severity="warning" if "slot" in keys else "error",
                ranks=every["rank"].unique().to_list(),
                dataset=loader.name,
                samples=pl.concat(held)["sample"],
                count=len(every),
                where=place_of(run, epoch, first["rank"][0], first["batch"][0]),
                help=help,
            )


def _empty_rows(run: Run) -> pl.DataFrame:
    """Rows of a sample that hold only padding. A filler row belongs to no sample."""
    columns = ("pass_id", "batch", "slot", "side", "length")
    found = [pl.DataFrame(schema=dict.fromkeys((*columns, "rank"), pl.Int32))]
    for rank, chunk in run.chunks("sequences", *columns):
        if len(own := pl.DataFrame(chunk)) and own["length"].min() == 0:
            # A decoder's labels that are all ignored are a case of masked-labels.
            own = own.filter(pl.col("slot") >= 0, pl.col("side") != DECODER, length=0)
            found.append(own.with_columns(rank=rank).cast(pl.Int32))
    return pl.concat(found)


def empty_segments(run: Run) -> Iterator[Finding]:
    for scan in scans(run):
        if count := scan.sums[Sign.EMPTY_SEGMENT.name]:
            offenders = Offenders(run, scan, scan.showing(Sign.EMPTY_SEGMENT))
            finding = offenders.finding(
                f"cu_seqlens marks {count_of(count, 'segment')} with no tokens",
                offenders.excerpt("an empty segment lies before this token", Sign.EMPTY_SEGMENT),
                severity="warning",
                help="remove samples that have no tokens before packing",
            )
            # An empty sample has no row of its own, so the row that shows it may be its neighbour's.
            yield dataclasses.replace(finding, samples=finding.samples if scan.noun == "pack" else [], count=count)


@rule
def empty_pack(run: Run) -> Iterator[Outcome]:
    """A sampler planned no batch, or a batch, pack or segment is empty.

    ## What it checks

    A loader over a dataset that is not empty must yield a batch on every rank that reads it, and every batch, row
    and segment must hold something. After a crash, it also looks among the failing frames' locals for a sampler
    whose plan is empty.

    ## Usual causes

    - A packing sampler discards any step that cannot fill every rank, and the dataset is small.
    - `drop_last=True`, with fewer samples a rank than the batch size.
    - A collator removes every sample of a batch.

    ## How to fix it

    Keep the short last step, or use fewer ranks or a smaller batch. Filter the dataset before the loader.

    ## What it leaves alone

    Ranks that never open the loader, such as pipeline stages; dispatched batches; filler rows; a pack's padded tail.
    """
    batches = run.table("batches", "pass_id", "batch", "rows")
    findings = [
        *_planned_nothing(run),
        *_empty_loaders(run),
        *_empty_parts(
            run, batches.filter(rows=0), "batch", "filter the dataset before the loader, not in the collator"
        ),
        *_empty_parts(run, _empty_rows(run), "row", "remove samples that have no tokens"),
        *empty_segments(run),
    ]
    yield from findings
    if not findings and len(batches):
        fewest = count_of(int(batches["rows"].to_numpy().min()), "row")
        yield Verified(f"all {count_of(len(batches), 'batch')} hold something, at least {fewest}")

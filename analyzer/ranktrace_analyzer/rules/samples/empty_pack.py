import dataclasses
import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epoch_of_pass, epochs, used_loaders
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.derived.ranks.failures import Failure, fatal_failures, frame_name
from ranktrace_analyzer.derived.samples.deliveries import delivered, place_of
from ranktrace_analyzer.derived.tokens.scan import scan_of, scans
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_rows, at_tokens, detector, shows
from ranktrace_analyzer.derived.tokens.unread import unread_tokens
from ranktrace_analyzer.derived.tokens.vocabulary import SPECIAL
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import agree, all_of, count_of, name_ranks
from ranktrace_analyzer.reading.attempts import CLAIMED_WORLD
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows

_PLAN = re.compile(r"batch|pack|bin|plan|step|bucket|group", re.IGNORECASE)
EMPTY_SEGMENT = Sign()
ONLY_FILLER = Sign()  # the row is one token throughout: a special one, or an untrained one that no mask calls real

_BATCH = ("rank", "pass_id", "batch")
_SMALL_DATA = "use more data, fewer ranks or a smaller batch, or keep a short last step by dealing it out to the ranks"


@detector
def _emptiness(block: Block) -> Found:
    rows = block.rows
    if (starts := rows.marks.get("cu_starts")) is not None:
        yield at_tokens(EMPTY_SEGMENT, starts[1:][starts[1:] == starts[:-1]])
    sizes = np.diff(rows.offsets)
    is_constant = (sizes > 1) & (rows.column("constant_tail") >= sizes)
    if is_constant.any():
        is_untrained = rows.unmasked & rows.labelled & (rows.targets == 0)
        is_filler = rows.landmarks.are(rows.offsets[1:] - 1, SPECIAL) | is_untrained
        yield at_rows(ONLY_FILLER, rows, is_constant & is_filler)


def _empty_plan(failure: Failure) -> tuple[str, Table, str] | None:
    """A sampler and an empty list of batches among the failing frames' locals: its description, settings and line."""
    for frame in reversed(failure.origin.frames):
        local = frame.locals
        for sampler in (each for each in local.values() if each.sampler):
            attributes = sampler.attributes
            lists = {name: each.length for name, each in (local | attributes).items() if each.type != "str"}
            empty = [name for name, length in lists.items() if length == 0 and _PLAN.search(name)]
            samples = max((each.length or 0 for each in attributes.values() if each.type != "str"), default=0)
            if empty and samples:
                settings = {name: str(each.value) for name, each in attributes.items() if each.value is not None}
                settings.pop("rank", None)
                rows = {sampler.type: [f"{name}={value}" for name, value in settings.items()][:8], empty[0]: ["[]"]}
                return (
                    f"{sampler.type} planned 0 batches for {count_of(samples, 'sample')}",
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
    if not each.finished or each.batches or each.failed_batches:
        return False
    if each.info.length == 0 or each.setting("listed") == 0:  # nothing was there to yield
        return False
    # Unpadded evaluation may leave a rank out.
    evaluates = any(loader.phase == "evaluate" and loader.first.roots == each.roots for loader in used_loaders(run))
    if epoch.phase != "train" and evaluates and each.info.site in {own.site for own in used_loaders(run)}:
        return False
    if epoch.phase == "evaluate" or sampling_of(run, epoch).resumed:
        return False
    return not (each.info.stream and any(peer.joined for peer in epoch.passes.values()))


def _empty_loaders(run: Run) -> Iterator[Finding]:
    reported = set()
    for epoch in epochs(run):
        empty = [each for each in epoch.passes.values() if _yielded_nothing(run, epoch, each)]
        if not empty or epoch.loader.site in reported:
            continue
        reported.add(epoch.loader.site)
        first, sampling = empty[0], sampling_of(run, epoch)
        length, size = first.info.length, first.info.batch_size
        notes, help = [], _SMALL_DATA
        if length is None:
            help = "a one-shot iterator is used up after one epoch, and a stream with few shards leaves ranks empty"
        elif sampling.drops_last and size:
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


def _empty_parts(run: Run, empty: pl.DataFrame, noun: str, lacks: str, help: str) -> Iterator[Finding]:
    """`empty` has rank, pass_id and batch, and `slot` if it names rows and not whole batches."""
    by_epoch: dict[Epoch, list[pl.DataFrame]] = {}
    for (rank, pass_id), own in empty.partition_by("rank", "pass_id", as_dict=True).items():
        if epoch := epoch_of_pass(run).get((rank, pass_id)):
            by_epoch.setdefault(epoch, []).append(own)
    for loader in used_loaders(run):
        if faulty := {epoch: pl.concat(by_epoch[epoch]) for epoch in loader.epochs if epoch in by_epoch}:
            keys = [name for name in ("rank", "batch", "slot") if name in empty.columns]
            held = [delivered(run, epoch).matching(own, keys) for epoch, own in faulty.items()]
            epoch, first = next(iter(faulty.items()))
            every = pl.concat(faulty.values())
            yield Finding(
                f"{count_of(len(every), noun)} had {lacks} in {agree(len(every), 'it', 'them')}",
                severity="warning" if "slot" in keys else "error",
                ranks=every["rank"].unique().to_list(),
                dataset=loader.name,
                samples=pl.concat(held)["sample"],
                count=len(every),
                where=place_of(run, epoch, first["rank"][0], first["batch"][0]),
                help=help,
            )


def _batches_without_input(batches: pl.DataFrame) -> pl.DataFrame:
    """Those with no row, or whose first array has no element. The others, such as boxes, may well have none."""
    first_array = pl.col("shapes").str.extract(r"(\[\d[\d,]*\])")
    suspects = batches.filter((pl.col("rows") == 0) | pl.col("shapes").str.contains(r"[\[,]0[\],]"))
    return suspects.filter((pl.col("rows") == 0) | first_array.str.contains(r"[\[,]0[\],]")).select(_BATCH)


def _without_tokens(scan: Scan) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The batches that hold only padding; and in the others, such rows of a sample. A filler row belongs to none."""
    is_empty = (pl.col("length") == 0) | shows(ONLY_FILLER)
    # A decoder's labels that are all ignored are a case of masked-labels.
    is_input = pl.col("side") != DECODER
    rows = scan.kept.filter(is_empty, is_input)
    if not len(rows):
        return rows.select(_BATCH), rows.select(*_BATCH, "slot")
    filled = scan.kept.matching(rows, _BATCH).filter(~is_empty, is_input)
    batches = rows.select(_BATCH).unique(maintain_order=True).join(filled, _BATCH, "anti", maintain_order="left")
    rows = rows.filter(pl.col("slot") >= 0).join(batches, _BATCH, "anti", maintain_order="left")
    return batches, rows.select(*_BATCH, "slot")


def _filled(run: Run, loader: Loader, scan: Scan | None) -> Outcome:
    if unread := unread_tokens(run, loader):
        return unread
    what = "something" if scan is None else "tokens"
    statement = f"{all_of(loader.batches, 'batch', 'holds', 'hold')} {what}"
    return Verified(statement, loader.name, loader.batches, loader.batches)


def _empty_segments(run: Run) -> Iterator[Finding]:
    for scan in scans(run):
        if count := scan.counts.signs[EMPTY_SEGMENT]:
            faulty = FaultyRows(run, scan, scan.showing(EMPTY_SEGMENT))
            finding = faulty.finding(
                f"cu_seqlens marks {count_of(count, 'segment')} with no tokens",
                faulty.excerpt("an empty segment lies before this token", EMPTY_SEGMENT),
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
    and segment must hold something other than padding, whether tokens come in rows or in one flat pack. After a
    crash, it also looks among the failing frames' locals for a sampler whose plan is empty.

    ## Usual causes

    - A packing sampler discards any step that cannot fill every rank, and the dataset is small.
    - `drop_last=True`, with fewer samples a rank than the batch size.
    - A collator removes every sample of a batch.

    ## How to fix it

    Keep the short last step, or use fewer ranks or a smaller batch. Filter the dataset before the loader.

    ## What it leaves alone

    Ranks that never open the loader, such as pipeline stages; dispatched batches; filler rows; a pack's padded tail.
    """
    hollow = run.collect(_batches_without_input, "batches", "pass_id", "batch", "rows", "shapes")
    findings = [*_planned_nothing(run), *_empty_loaders(run), *_empty_segments(run)]
    findings += _empty_parts(run, hollow, "batch", "nothing", "filter the dataset before the loader, not after it")
    for scan in scans(run):
        batches, rows = (own.join(hollow, _BATCH, "anti", maintain_order="left") for own in _without_tokens(scan))
        findings += _empty_parts(run, batches, "batch", "no token", "do not emit a pack or a batch that got no tokens")
        findings += _empty_parts(run, rows, "row", "no token", "remove samples that have no tokens")
    yield from findings
    if not findings:
        yield from (_filled(run, loader, scan_of(run, loader)) for loader in used_loaders(run))

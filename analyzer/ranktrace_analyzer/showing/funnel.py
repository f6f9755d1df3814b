"""From the rows of the user's files to those that were trained, and where the others went."""

import itertools
from collections.abc import Iterator

import polars as pl

from ranktrace.format.events import Shrunk, Source
from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.loaders.steps import BATCH, PASS
from ranktrace_analyzer.derived.origins.files import by_index, files_of
from ranktrace_analyzer.derived.origins.matching import match, whole_epoch
from ranktrace_analyzer.derived.origins.rows import makings_of, name_origins, origins_in
from ranktrace_analyzer.derived.samples.deliveries import ROOT_INDEX
from ranktrace_analyzer.derived.samples.filters import filters, lineage
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.derived.tokens.row_samples import sample_finder
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.findings.pictures import Stage
from ranktrace_analyzer.findings.wording import count_of, percent
from ranktrace_analyzer.reading.run import Run

_SHOWN_FILES = 8


def _files(run: Run, loader: Loader) -> list[Source]:
    if linked := [source for root in lineage(run, loader) for source in files_of(run, root)]:
        return linked
    return [source for source in makings_of(run, loader).sources if source.name]


def _removals(run: Run, loader: Loader, files: list[Source]) -> Iterator[Stage]:
    roots = [*lineage(run, loader), *(source.root for source in files)]
    events = [group[0] for group in filters(run) if group[0].root in roots]
    for event in events:
        named = name_origins(by_index(run, event.root, event.removed).values())
        cause = f"{'map' if event.by_map else 'filter'} at {event.site}"
        removed = event.before - event.after
        words = f"{count_of(removed, 'row')} by a {cause}{named and f': {named}'}"
        yield Stage("removed", words, removed, max(each.before for each in events), is_lost=True)
    for shrunk in run.processes[loader.first.rank].all(Shrunk):
        kept = next((each.after for each in events if each.by_map and each.site == shrunk.site), shrunk.before)
        if shrunk.result in roots and kept != shrunk.result.length:
            yield Stage("regrouped", f"{count_of(kept, 'row')} into {shrunk.result.length:,} by a map at {shrunk.site}")


def _samples_among(run: Run, scan: Scan, condition: pl.Expr) -> int:
    """Of the first epoch. Rows are counted where their samples have no indices."""
    finder = sample_finder(run, scan.loader)
    first = finder.members.filter(epoch=1)

    def identify(rows: pl.DataFrame) -> pl.DataFrame:
        rows = finder.add_to(rows.filter(condition).join(first, PASS, "semi", maintain_order="left"), "part", "sample")
        unnamed = -1 - pl.int_range(pl.len())  # so that a stream's rows do not all fall in one partition
        return rows.select(key=pl.when(pl.col("sample") >= 0).then(ROOT_INDEX).otherwise(unnamed))

    def count(rows: pl.DataFrame) -> tuple[int, int, bool]:
        return len(rows), rows["key"].n_unique(), (rows["key"] < 0).any()

    columns = dict.fromkeys([*BATCH, "slot", *condition.meta.root_names()])
    rows, samples, unnamed = zip(*scan.kept.partitioned(pl.col("key"), *columns, change=identify).map(count))
    return sum(rows) if any(unnamed) else sum(samples)


def _batch_rows(scan: Scan) -> int:
    """Fewer than the scan's rows where a collator joined samples. One may lie across two groups of those."""
    groups = scan.kept.map(lambda rows: (rows.n_unique(), rows.head(1).rows(), rows.tail(1).rows()), *BATCH, "row")
    across = sum(last == first != [] for (_, _, last), (_, first, _) in itertools.pairwise(groups))
    return sum(count for count, _, _ in groups) - across


def _token_stages(run: Run, loader: Loader, length: int | None) -> Iterator[Stage]:
    if (scan := scan_of(run, loader)) is None:
        return
    counts = scan.counts
    if scan.shows_cuts and not scan.chunked:
        cut = _samples_among(run, scan, scan.truncated | scan.lost_reply_header)
        words = f"{count_of(cut, scan.noun)}, at {count_of(scan.cut_length, 'token')}" if cut else "none"
        yield Stage("truncated", words, cut, length, is_lost=True)
    rows = _batch_rows(scan)
    if rows < counts.rows and not scan.labelling.pairs and scan.labelling.convention != "seq2seq":
        yield Stage("packed", f"{counts.rows / rows:.1f} samples to a row, on average")
    elif counts.packs:
        yield Stage("packed", f"{counts.segments / counts.rows:.1f} samples to a row, on average")
    if loader.phase == "train" and counts.labelled_rows:
        with_targets = _samples_among(run, scan, pl.col("targets") > 0)
        yield Stage("with targets", count_of(with_targets, scan.noun), with_targets, length)
        words = f"{counts.targets:,} of {count_of(counts.tokens, 'token')} ({percent(counts.targets, counts.tokens)})"
        if len(loader.epochs) > 1:
            words += f", in {len(loader.epochs):,} epochs"
        yield Stage("trained", words, counts.targets, counts.tokens)


def _never_delivered(run: Run, loader: Loader) -> Iterator[Stage]:
    """Whatever removed them. This reads the text of every sample, so it is left out where the counts add up."""
    sources, users = makings_of(run, loader).sources, used_loaders(run)
    users = [each for each in users if each is loader or any(own in sources for own in makings_of(run, each).sources)]
    tallies = [tally_of(run, each.epochs[0]) for each in users]
    delivered = sum(tally.length - tally.missing for tally in tallies if tally)
    if not loader.epochs[0].finished or delivered == sum(source.rows or 0 for source in sources):
        return
    decoded = [whole_epoch(run, each) for each in users]
    for source in sources if all(each.is_whole for each in decoded) else ():
        unseen = match(run, source.id, pl.concat(each.samples for each in decoded)).unseen
        if origins := origins_in(run, source, unseen):
            words = f"the text of {count_of(len(origins), 'row')}: {name_origins(origins.values())}"
            yield Stage("in no batch", words, len(origins), source.rows, is_lost=True)


def stages_before(run: Run, loader: Loader) -> list[Stage]:
    """The files and removals that are known to lie before its dataset."""
    files = _files(run, loader)
    rows = sum(source.rows or 0 for source in files)
    stages = [
        Stage(
            "file", f"{source.name}, {count_of(source.rows, 'row') if source.rows else 'not read'}", source.rows, rows
        )
        for source in files[:_SHOWN_FILES]
    ]
    if len(files) > _SHOWN_FILES:
        stages.append(Stage("...", f"{len(files) - _SHOWN_FILES:,} more"))
    return [*stages, *_removals(run, loader, files)]


def funnel(run: Run, loader: Loader) -> list[Stage]:
    stages, epoch = stages_before(run, loader), loader.epochs[0]
    if run.window is not None and not epoch.finished:  # the other counts are of a whole epoch
        return stages
    whole = None
    if (tally := tally_of(run, epoch)) and tally.length:
        # After a regrouping, samples are another unit than the rows before it.
        is_regrouped = any(stage.label == "regrouped" for stage in stages)
        whole = max([tally.length, *(stage.whole or 0 for stage in stages if not is_regrouped)])
        delivered = tally.length - tally.missing
        stages.append(
            Stage("kept", f"{count_of(tally.length, 'sample')} in this loader's dataset", tally.length, whole)
        )
        stages.append(Stage("delivered", f"{delivered:,} in {epoch.label}", delivered, whole))
    return [*stages, *_token_stages(run, loader, whole), *_never_delivered(run, loader)]

"""From the rows of the user's files to those that were trained, and where the others went."""

from collections.abc import Iterator

import polars as pl

from ranktrace.format.events import Shrunk, Source
from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.origins.files import by_index, files_of
from ranktrace_analyzer.derived.origins.matching import match, whole_epoch
from ranktrace_analyzer.derived.origins.rows import makings_of, name_origins, origins_in
from ranktrace_analyzer.derived.samples.filters import filters, lineage
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.derived.tokens.row_samples import with_samples
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run

Facts = Iterator[tuple[str, str]]
_SHOWN_FILES = 8


def _files(run: Run, loader: Loader) -> list[Source]:
    if linked := [source for root in lineage(run, loader) for source in files_of(run, root)]:
        return linked
    return [source for source in makings_of(run, loader).sources if source.name]


def _removals(run: Run, loader: Loader, files: list[Source]) -> Facts:
    roots = [*lineage(run, loader), *(source.root for source in files)]
    events = [group[0] for group in filters(run) if group[0].root in roots]
    for event in events:
        named = name_origins(by_index(run, event.root, event.removed).values())
        cause = f"{'map' if event.by_map else 'filter'} at {event.site}"
        yield "removed", f"{count_of(event.before - event.after, 'row')} by a {cause}{named and f': {named}'}"
    for shrunk in run.processes[loader.first.rank].all(Shrunk):
        kept = next((each.after for each in events if each.by_map and each.site == shrunk.site), shrunk.before)
        if shrunk.result in roots and kept != shrunk.result.length:
            yield "regrouped", f"{count_of(kept, 'row')} into {shrunk.result.length:,} by a map at {shrunk.site}"


def _samples_among(run: Run, scan: Scan, condition: pl.Expr) -> int:
    """Of the first epoch."""
    rows = with_samples(run, scan.loader, scan.rows.filter(condition).select(KEY), "part", "sample").filter(epoch=1)
    return rows.n_unique(["part", "sample"]) if (rows["sample"].fill_null(-1) >= 0).all() else len(rows)


def _token_facts(run: Run, loader: Loader) -> Facts:
    if (scan := scan_of(run, loader)) is None:
        return
    if scan.shows_cuts and not scan.chunked:
        cut = _samples_among(run, scan, scan.truncated | scan.lost_reply_header)
        yield "truncated", f"{count_of(cut, scan.noun)}, at {count_of(scan.cut_length, 'token')}" if cut else "none"
    rows = scan.rows.select(KEY[:4]).n_unique()
    if rows < scan.counts.rows and not scan.labelling.pairs and scan.labelling.convention != "seq2seq":
        yield "packed", f"{scan.counts.rows / rows:.1f} samples to a row, on average"
    elif scan.counts.packs:
        yield "packed", f"{scan.counts.segments / scan.counts.rows:.1f} samples to a row, on average"
    if loader.phase == "train" and scan.counts.labelled_rows:
        yield "with targets", count_of(_samples_among(run, scan, pl.col("targets") > 0), scan.noun)


def _never_delivered(run: Run, loader: Loader) -> Facts:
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
            yield "in no batch", f"the text of {count_of(len(origins), 'row')}: {name_origins(origins.values())}"


def funnel(run: Run, loader: Loader) -> list[tuple[str, str]]:
    """Nothing where no file and no removal is known."""
    files = _files(run, loader)
    facts = [
        ("file", f"{source.name}, {count_of(source.rows, 'row')}" if source.rows else f"{source.name}, not read")
        for source in files[:_SHOWN_FILES]
    ]
    facts += [("...", f"{len(files) - _SHOWN_FILES:,} more")] * (len(files) > _SHOWN_FILES)
    if not (facts := [*facts, *_removals(run, loader, files)]):
        return []
    epoch = loader.epochs[0]
    if run.window is not None and not epoch.finished:  # the other counts are of a whole epoch
        return facts
    if (tally := tally_of(run, epoch)) and tally.length:
        facts.append(("kept", f"{count_of(tally.length, 'sample')} in this loader's dataset"))
        facts.append(("delivered", f"{tally.length - tally.missing:,} in {epoch.label}"))
    return [*facts, *_token_facts(run, loader), *_never_delivered(run, loader)]

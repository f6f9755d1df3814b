"""Works out which rows a map left out, where it gave fewer than it got."""

import polars as pl

from ranktrace.format.events import Filter, Shrunk
from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.origins.files import sources, texts_of
from ranktrace_analyzer.derived.origins.matching import decode, is_made_of, is_one_for_one, match, whole_epoch
from ranktrace_analyzer.derived.origins.rows import TRIED_ROWS
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.run import Run


def _begin_alike(samples: pl.DataFrame) -> bool:
    """Packs of whole chats do. Chunks of a stream do not, and they cut texts in two."""
    return 10 * samples["first"].unique_counts().to_numpy().max(initial=0) >= 9 * len(samples)


def _unseen_rows(run: Run, event: Shrunk, source: int, users: list[Loader]) -> list[int] | None:
    """None unless all that the map gave was delivered."""
    decoded = [whole_epoch(run, loader) for loader in users]
    samples = pl.concat(each.samples for each in decoded)
    if not all(each.is_whole for each in decoded) or samples["key"].n_unique() < (event.result.length or 0):
        return None
    matches = match(run, source, samples)
    if len(matches.held) == matches.held["key"].n_unique() == matches.held["row"].n_unique() == event.result.length:
        # Every row that is left is known, so the others are too, though they may have no text of their own.
        return texts_of(run, source).join(matches.held, "row", "anti")["row"].unique().sort().to_list()
    return matches.unseen


def _left_out(run: Run, event: Shrunk) -> Filter | None:
    users = [loader for loader in used_loaders(run) if event.result in loader.first.info.roots]
    if not users or event.source is None or event.source not in sources(run):
        return None
    samples = decode(run, users[0], most_rows=TRIED_ROWS).samples
    matches = match(run, event.source, samples)
    if not is_made_of(samples, matches):
        return None
    is_whole = _begin_alike(samples)
    if is_one_for_one(matches) and (is_whole or samples["tokens"].n_unique() > 1):
        # The few that hold two rows may be packs, in which both are trained.
        unseen = _unseen_rows(run, event, event.source, users)
        count = event.before - (event.result.length or 0)
        if matches.held["key"].is_duplicated().any():
            count = min(count, len(unseen or []))
        unseen = unseen if unseen and len(unseen) <= count else []  # some may only be cut short of their own texts
    else:
        unseen = (_unseen_rows(run, event, event.source, users) or []) if is_whole else []
        count = len(unseen)
    if not count:
        return None
    removed = unseen[:MOST_SAMPLES]
    found = Filter(event.root, event.before, event.before - count, removed, event.library, event.site, by_map=True)
    return changed(found, time=event.time)


def rows_left_out(run: Run) -> list[Filter]:
    """As the events of a filter would give them."""
    return [found for event in run.processes[run.ranks[0]].all(Shrunk) if (found := _left_out(run, event))]

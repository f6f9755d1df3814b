"""The rows of the user's files that a loader's samples were made of."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from ranktrace.format.events import Raised, Source
from ranktrace_analyzer.derived.loaders.epochs import Loader, pass_keys
from ranktrace_analyzer.derived.origins.files import Origin, by_index, files_of, in_file, sources
from ranktrace_analyzer.derived.origins.matching import decode, is_one_for_one, match
from ranktrace_analyzer.derived.samples.deliveries import PART_SHIFT, ROOT_INDEX, delivered
from ranktrace_analyzer.derived.samples.identity import has_own_datasets
from ranktrace_analyzer.findings.wording import name_numbers
from ranktrace_analyzer.reading.run import Run, derived

TRIED_ROWS = 256  # of a loader, to learn which sources it is made of
_SHOWN_FILES = 4


class Makings(NamedTuple):
    sources: list[Source]  # by the text of its samples; the one that most come from is first
    is_one_for_one: bool


@derived
def makings_of(run: Run, loader: Loader) -> Makings:
    read = [source for source in sources(run).values() if source.rows]
    # The rows that a map got stand in for a file that was not read.
    read = [each for each in read if each.name] or [each for each in read if each.root and files_of(run, each.root)]
    if not read:
        return Makings([], True)
    samples = decode(run, loader, most_rows=TRIED_ROWS).samples
    matches = {source.id: match(run, source.id, samples) for source in read}
    chosen, explained = [], set[int]()
    for source in sorted(read, key=lambda each: -matches[each.id].held["key"].n_unique()):
        keys = set(matches[source.id].held["key"])
        # A file that only repeats another's rows, as a leaked test set does, is not where they came from.
        if 2 * len(keys - explained) > len(keys):
            chosen.append(source)
            explained |= keys
    if not chosen or 2 * len(explained) <= len(samples):
        return Makings([], True)
    return Makings(chosen, is_one_for_one(matches[chosen[0].id]))


def origins_in(run: Run, source: Source, rows: Iterable[int]) -> dict[int, Origin]:
    return by_index(run, source.root, rows) if source.name is None and source.root else in_file(run, source, rows)


def _by_text(run: Run, loader: Loader, identities: list[int]) -> dict[int, list[Origin]]:
    makings, found = makings_of(run, loader), {}
    samples = decode(run, loader, identities).samples if makings.sources else pl.DataFrame()
    for source in reversed(makings.sources):
        held = match(run, source.id, samples).held
        origins = origins_in(run, source, held["row"])
        for key, rows in held.group_by("key").agg("row").iter_rows():
            if len(rows) == 1 or not makings.is_one_for_one:
                found[key] = [origins[row] for row in rows if row in origins]
    return found


def _failed(run: Run, loader: Loader) -> pl.DataFrame:
    """The `part` and `sample` of all that fetches asked for before they raised."""
    own = pass_keys(loader)
    failures = (event for event in run.all(Raised) if (event.rank, event.place[0]) in own)
    asked = [pair for event in failures for pair in zip(event.parts, event.samples)]
    return pl.DataFrame(asked, schema={"part": pl.Int32, "sample": pl.Int64}, orient="row")


def _identities(run: Run, loader: Loader, samples: list[int]) -> dict[int, int]:
    """Of the samples whose index belongs to only one of the loader's datasets."""
    if len(loader.first.info.roots) == 1:
        return {sample: sample for sample in samples}
    is_wanted, columns = pl.col("sample").is_in(samples), ("part", "sample")
    frames = [delivered(run, epoch).filter(is_wanted, columns=columns) for epoch in loader.epochs]
    known = pl.concat([*frames, _failed(run, loader).filter(is_wanted)]).select("sample", identity=ROOT_INDEX).unique()
    return dict(known.filter(pl.len().over("sample") == 1).iter_rows())


def origins_of(run: Run, loader: Loader, samples: list[int]) -> dict[int, list[Origin]]:
    """By root index, for those that the evidence decides. A pack has several."""
    # Otherwise an index may name another sample on each rank or in each epoch.
    datasets = {each.roots for epoch in loader.epochs for each in epoch.passes.values()}
    if not sources(run) or len(datasets) > 1 or has_own_datasets(run, loader.epochs[0]):
        return {}
    identities = _identities(run, loader, samples)
    found: dict[int, list[Origin]] = {}
    for part, root in enumerate(loader.first.info.roots):
        own = [sample for sample, identity in identities.items() if identity >> PART_SHIFT == part]
        found |= {sample: [origin] for sample, origin in by_index(run, root, own).items()}
    if rest := {identity: sample for sample, identity in identities.items() if sample not in found}:
        found |= {rest[key]: origins for key, origins in _by_text(run, loader, list(rest)).items() if origins}
    return found


def name_origins(origins: Iterable[Origin]) -> str:
    """`lines 5 and 10 of train.jsonl`."""
    numbers = defaultdict(list)
    for file, unit, number in origins:
        numbers[file, unit].append(number)
    named = [
        f"{name_numbers(unit, own, 12)} of {file}{' (counted from 0)' if unit == 'row' else ''}"
        for (file, unit), own in numbers.items()
    ]
    return "; ".join(named[:_SHOWN_FILES] + ["..."] * (len(named) > _SHOWN_FILES))

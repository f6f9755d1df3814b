"""One pass over all the tokens of a run. Each block gives a summary, and a loader's summaries merge into its scan."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass, used_loaders
from ranktrace_analyzer.derived.loaders.layout import known_layout
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.consumers import Consumer, consumer_of
from ranktrace_analyzer.derived.tokens.conventions import Labelling, labellings
from ranktrace_analyzer.derived.tokens.counts import count_block
from ranktrace_analyzer.derived.tokens.rows import rows_of
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan, Summary
from ranktrace_analyzer.derived.tokens.signs import DETECTORS, SIGNS, Block, Detector, Sign, find_signs
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary, vocabularies
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.scratch import Scratch
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables


class _Reading(NamedTuple):
    """How the rows of some passes are read."""

    loader: str
    vocabulary: Vocabulary
    labelling: Labelling
    consumer: Consumer


class _Plan(NamedTuple):
    """All that a worker needs to scan its ranks."""

    readings: dict[tuple[int, int], _Reading]  # by rank and pass id
    detectors: list[Detector]
    signs: dict[Sign, Sign]  # as they are numbered where the rules run
    scratch: Scratch


def _summarise(block: Block, plan: _Plan) -> tuple[Summary, pl.DataFrame]:
    rows, counts = block.rows, count_block(block)
    columns = dict.fromkeys(sign.column for sign in plan.signs.values())
    signs = {column: np.zeros(counts.rows, np.uint32) for column in columns}
    reach = np.zeros(counts.rows, np.int32)
    for found, starts, _, own_rows in find_signs(block, plan.detectors):
        sign = plan.signs[found]
        row = rows.landmarks.row_of(starts) if own_rows is None else own_rows
        signs[sign.column][row] |= sign.bit
        counts.signs[sign] += len(starts)
        if rows.marks and sign in (shapes.NO_REPLY, shapes.OPEN_REPLY, shapes.OPEN_TEXT):
            segment = rows.segment_start.searchsorted(starts, "right") - 1
            np.maximum.at(reach, row, (rows.segment_end - rows.segment_start)[segment].astype(np.int32))
    roles, conversations = block.turns.conversations()
    kept = {
        "length": (rows.end - rows.start).astype(np.int32),
        "targets": np.where(rows.column("label_kind") > 0, rows.targets, -1).astype(np.int32),
        "reach": reach,
        "roles": roles,
    }
    frame = pl.DataFrame({name: rows.frame[name] for name in (*KEY, "digest")} | kept | signs)
    return Summary(rows.vocabulary, counts, conversations), frame


def _scan_share(share: Tables, plan: _Plan) -> dict[str, Summary]:
    """By loader."""
    summaries: dict[str, Summary] = {}
    waiting: dict[str, list[pl.DataFrame]] = defaultdict(list)

    def keep_waiting() -> None:
        for loader, frames in waiting.items():
            summaries[loader].blocks.append(plan.scratch.keep(pl.concat(frames, rechunk=True)))
        waiting.clear()

    held = 0
    for block in blocks(share):
        for (loader, vocabulary, labelling, consumer), frame in by_pass(block, plan.readings):
            for rows in rows_of(frame, vocabulary, labelling):
                summary, kept = _summarise(Block(rows, consumer), plan)
                summaries.setdefault(loader, Summary(vocabulary)).merge(summary)
                waiting[loader].append(kept)
        if (held := held + len(block)) >= sizes.PIECE_ROWS // 2:
            keep_waiting()
            held = 0
    keep_waiting()
    return summaries


def _first_digests(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.unique("rank", keep="first")


def _is_sliced(run: Run, scan: Scan) -> bool:
    """Most context parallelism slices rows after the loader, so that peers are given equal ones."""
    layout = known_layout(run)
    if layout is None or not layout.slices_sequences:
        return False
    firsts = dict(_first_digests(scan.kept.collect(_first_digests, "rank", "digest")).iter_rows())
    return any(len({firsts[rank] for rank in peers}) > 1 for peers in layout.groups(list(firsts)))


@derived
def _scans(run: Run, detectors: int) -> dict[Loader, Scan]:
    """It is made again if more rules have been loaded since."""
    scanned = {loader.name: loader for loader in used_loaders(run) if loader in labellings(run)}
    if not scanned:
        return {}
    distinct: dict[tuple[str, int], _Reading] = {}
    plan = _Plan({}, list(DETECTORS), {sign: sign for sign in SIGNS}, run.workers.scratch)
    for key, epoch in epoch_of_pass(run).items():
        if (loader := epoch.loader).name in scanned:
            vocabulary = vocabularies(run)[key]
            reading = _Reading(loader.name, vocabulary, labellings(run)[loader], consumer_of(run, loader))
            plan.readings[key] = distinct.setdefault((loader.name, id(vocabulary)), reading)
    summaries: dict[str, Summary] = {}
    for own in run.summarise(lambda share: _scan_share(share, plan), "sequences"):
        for name, summary in own.items():
            summaries.setdefault(name, Summary(summary.vocabulary)).merge(summary)
    found = {}
    for name, loader in scanned.items():
        found[loader] = Scan(loader, labellings(run)[loader], consumer_of(run, loader), summaries[name], run.workers)
    for scan in found.values():
        scan.sliced = _is_sliced(run, scan)
    return found


def scans(run: Run) -> list[Scan]:
    """One for each loader that delivered tokens to training or evaluation."""
    return list(_scans(run, len(DETECTORS)).values())


def scan_of(run: Run, loader: Loader) -> Scan | None:
    return _scans(run, len(DETECTORS)).get(loader)

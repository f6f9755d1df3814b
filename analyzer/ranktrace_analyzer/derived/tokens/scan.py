"""One pass over all the tokens of a run. Each block gives a summary, and a loader's summaries merge into its scan."""

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass, used_loaders
from ranktrace_analyzer.derived.loaders.layout import known_layout
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.derived.tokens.conventions import labellings
from ranktrace_analyzer.derived.tokens.counts import count_block
from ranktrace_analyzer.derived.tokens.rows import rows_of
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan, Summary
from ranktrace_analyzer.derived.tokens.signs import DETECTORS, Block, find_signs, sign_columns
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary, vocabularies
from ranktrace_analyzer.reading.run import Run, derived


def summarise(block: Block) -> Summary:
    rows, counts = block.rows, count_block(block)
    signs = {column: np.zeros(counts.rows, np.uint32) for column in sign_columns()}
    reach = np.zeros(counts.rows, np.int32)
    for sign, starts, _, own_rows in find_signs(block):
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
    return Summary(counts, frame, conversations, rows.vocabulary)


def _is_sliced(run: Run, scan: Scan) -> bool:
    """Most context parallelism slices rows after the loader, so that peers are given equal ones."""
    layout = known_layout(run)
    if layout is None or not layout.slices_sequences:
        return False
    firsts = dict(scan.rows.group_by("rank").agg(pl.col("digest").first()).iter_rows())
    return any(len({firsts[rank] for rank in peers}) > 1 for peers in layout.groups(list(firsts)))


@derived
def _scans(run: Run, detectors: int) -> dict[Loader, Scan]:
    """It is made again if more rules have been loaded since."""
    found = {
        loader: Scan(loader, labellings(run)[loader], consumer_of(run, loader))
        for loader in used_loaders(run)
        if loader in labellings(run)
    }
    groups: dict[tuple[Scan, int], tuple[Scan, Vocabulary]] = {}
    group_of = {}
    for key, epoch in epoch_of_pass(run).items():
        if scan := found.get(epoch.loader):
            vocabulary = vocabularies(run)[key]
            group_of[key] = groups.setdefault((scan, id(vocabulary)), (scan, vocabulary))
    for block in blocks(run) if found else ():
        for (scan, vocabulary), frame in by_pass(block, group_of):
            for rows in rows_of(frame, vocabulary, scan.labelling):
                scan.merge(summarise(Block(rows, scan.consumer)))
    for scan in found.values():
        scan.sliced = _is_sliced(run, scan)
    return found


def scans(run: Run) -> list[Scan]:
    """One for each loader that delivered tokens to training or evaluation."""
    return list(_scans(run, len(DETECTORS)).values())


def scan_of(run: Run, loader: Loader) -> Scan | None:
    return _scans(run, len(DETECTORS)).get(loader)

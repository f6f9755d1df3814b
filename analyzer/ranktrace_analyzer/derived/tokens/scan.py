"""One pass over all the tokens of a run. Of each row it keeps a few numbers, and of each loader some sums."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass, used_loaders
from ranktrace_analyzer.derived.loaders.layout import known_layout
from ranktrace_analyzer.derived.tokens.columns import blocks, by_pass
from ranktrace_analyzer.derived.tokens.consumers import consumer_of
from ranktrace_analyzer.derived.tokens.conventions import labellings
from ranktrace_analyzer.derived.tokens.label_signs import documents, label_signs
from ranktrace_analyzer.derived.tokens.roles import ROLE_NAMES
from ranktrace_analyzer.derived.tokens.rows import Rows, rows_of
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.signs import Found, Sign
from ranktrace_analyzer.derived.tokens.structure_signs import structure_signs
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.derived.tokens.vocabulary import STOP, Vocabulary, vocabularies
from ranktrace_analyzer.reading.run import Run, derived


def find_signs(rows: Rows, turns: Turns) -> Found:
    """Each sign with the starts and ends of the ranges that show it. A sign may come more than once."""
    yield from structure_signs(rows, turns)
    yield from label_signs(rows, turns)


def _row_signs(rows: Rows, scan: Scan) -> Iterator[tuple[Sign, np.ndarray]]:
    """The signs that lie in a row's counts or in its largest id, and not at a place."""
    consumer, vocabulary = scan.consumer, rows.vocabulary
    yield Sign.OVERFLOW, rows.column("overflow") > 0
    # A decoder's labels have no mask, and a pad token that stops nothing has no other reason to be among them.
    shortest = np.where(rows.decoder & (vocabulary.pad not in vocabulary.stops), 1, 4)
    tail = np.flatnonzero(rows.unmasked & (rows.column("constant_tail") >= shortest))
    last, trained_tail = rows.offsets[1:][tail] - 1, np.zeros(len(rows.start), bool)
    if vocabulary.pad is not None:
        trained_tail[tail] = (rows.landmarks.at(last) == vocabulary.pad) & rows.is_trained(last)
    yield Sign.PADDING_TRAINED, rows.labelled & ((rows.column("padding_labels") > 0) | trained_tail)
    if consumer.losses:
        outputs, label_max = max(loss["classes"] for loss in consumer.losses), rows.column("label_max")
        yield Sign.PAST_OUTPUTS, (label_max >= outputs) & ((rows.labelling.ignore or 0) < outputs)
        yield Sign.NEGATIVE_LABEL, ~np.isin(rows.column("negative_label"), [0, *consumer.ignored])
    yield Sign.NEGATIVE_ID, rows.column("negative_ids") > 0
    if consumer.embeddings:
        yield Sign.PAD_PAST_EMBEDDING, (rows.column("padding_max") >= consumer.embeddings) & ~rows.decoder
    tokens, filled = rows.landmarks.tokens, np.flatnonzero(np.diff(rows.offsets))
    top = int(tokens.max(initial=0))
    scan.sums["foreign"] += rows.holds_foreign_ids
    if consumer.embeddings and top >= consumer.embeddings:
        past = np.zeros(len(rows.start), bool)
        past[filled] = np.maximum.reduceat(tokens, rows.start[filled]) >= consumer.embeddings
        yield Sign.PAST_EMBEDDING, past & (~rows.decoder | consumer.encoder_decoder)


def _add_sums(scan: Scan, rows: Rows, turns: Turns) -> None:
    marks, lengths = rows.landmarks, rows.segment_end - rows.segment_start
    real, padding = int((rows.end - rows.start).sum()), rows.column("padding")
    labelled = rows.column("label_kind") > 0
    sums = {
        "tokens": real,
        "padding": padding.sum(dtype=np.int64) + rows.offsets[-1] - real,
        "labelled tokens": (rows.end - rows.start)[labelled].sum(),
        "labelled rows": labelled.sum(),
        "padded rows": (rows.labelled & (padding > 0)).sum(),
        "known padding": (~rows.unmasked | (rows.end < rows.offsets[1:])).sum(),
        "padding labels": rows.column("padding_labels")[rows.labelled].sum(),
        "targets": rows.targets.sum(),
        "segments": (lengths > 1).sum(),
        "packs": (np.bincount(rows.segment_row) > 1).sum() if rows.marks else 0,
        "documents": len(documents(rows)[0]),
        "unplaced": (rows.column("slot") < 0).sum(),
        "unread": 0 if rows.has_tokens else len(rows.start),
        "turns": len(turns),
        "conversations": turns.roles_present[0].sum(),
        "replies": len(turns.replies),
        "trained replies": (turns.trained[turns.replies] > 0).sum(),
        "stops": len(marks.where(STOP)),
        "opened": (marks.at(rows.start) == rows.vocabulary.bos).sum(),
        "closed": (marks.are(rows.end - 1, STOP) | rows.ends_in_label)[labelled].sum(),
    }
    # A collator's joined samples are listed apart, and share a row of the batch.
    first_of_row = (
        rows.frame.filter(pl.col("length") > 0).select(pl.struct("rank", "pass_id", "batch", "row", "side").rle())
        if rows.marks
        else ()
    )
    for name, starts in rows.marks.items():
        sums[name] = len(starts)
        sums[f"inner {name}"] = len(starts) - len(first_of_row)
    # A terminator counts with its turn.
    stopped = turns.closed & rows.is_trained(turns.end)
    for kind, counts in (("tokens", turns.end - turns.body + turns.closed), ("trained", turns.trained + stopped)):
        sums |= {f"{role} {kind}": total for role, total in zip(ROLE_NAMES, np.bincount(turns.role, counts))}
    sums["trained stops"] = stopped[turns.replies].sum()
    scan.sums.update({name: int(total) for name, total in sums.items()})
    for name, values in (("segment", lengths), ("padding", padding), ("padding labels", rows.column("padding_labels"))):
        scan.largest[name] = max(scan.largest[name], int(values.max(initial=0)))


def _add(scan: Scan, rows: Rows) -> None:
    turns = Turns(rows)
    signs, reach = np.zeros(len(rows.start), np.int32), np.zeros(len(rows.start), np.int32)
    for sign, starts, _ in find_signs(rows, turns):
        if not len(starts):
            continue
        row = rows.landmarks.row_of(starts)
        signs[row] |= 1 << sign
        scan.sums[sign.name] += len(starts)
        if rows.marks and sign in (Sign.NO_REPLY, Sign.OPEN_REPLY, Sign.OPEN_TEXT):
            segment = rows.segment_start.searchsorted(starts, "right") - 1
            np.maximum.at(reach, row, (rows.segment_end - rows.segment_start)[segment].astype(np.int32))
    for sign, chosen in _row_signs(rows, scan):
        signs[chosen] |= 1 << sign
    # A row whose labels are all ignored may have no segment to show it.
    empty = (
        (rows.targets == 0) & (rows.column("label_kind") > 0) & (rows.decoder | rows.stale & (rows.end > rows.start))
    )
    signs[empty] |= 1 << Sign.NO_TARGET
    _add_sums(scan, rows, turns)
    scan.seen |= int(np.bitwise_or.reduce(signs))
    if len(turns) or not scan.parts:
        scan.vocabulary = rows.vocabulary
    kept = {
        "length": (rows.end - rows.start).astype(np.int32),
        "targets": np.where(rows.column("label_kind") > 0, rows.targets, -1).astype(np.int32),
        "signs": signs,
        "reach": reach,
        "roles": turns.signatures(),
    }
    scan.parts.append(pl.DataFrame({name: rows.frame[name] for name in (*KEY, "digest")} | kept))


def _is_sliced(run: Run, scan: Scan) -> bool:
    """Most context parallelism slices rows after the loader, so that peers are given equal ones."""
    layout = known_layout(run)
    if layout is None or not layout.slices_sequences:
        return False
    firsts = dict(scan.rows.group_by("rank").agg(pl.col("digest").first()).iter_rows())
    return any(len({firsts[rank] for rank in peers}) > 1 for peers in layout.groups(list(firsts)))


@derived
def scans(run: Run) -> list[Scan]:
    """One for each loader that delivered tokens to training or evaluation."""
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
                _add(scan, rows)
    for scan in found.values():
        scan.sliced = _is_sliced(run, scan)
    return list(found.values())

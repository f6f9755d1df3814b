from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from ranktrace.format.tables import CHOSEN, DECODER, REJECTED
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, at_tokens, detector, shows
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import all_of, count_of, percent
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, total_of
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, skipped, verified, without_labels
from ranktrace_analyzer.rules.tokens.padding_trained import PADDING_TRAINED

REPLY_MISSED = Sign()  # a segment with no target has a reply
REPLY_EMPTY = Sign()  # or one that holds nothing
DOCUMENT = Sign()  # the text between two EOS of a row with no pack boundaries
NO_TARGET_IN_DOCUMENT = Sign()
PROMPTS_AMONG_DOCUMENTS = 0.25  # where so many have no target, EOS ends prompts too

_PLACE = ("rank", "pass_id", "batch")
_NO_TARGET = (shapes.NO_TARGET, shapes.NO_TARGET_AT_EDGE, NO_TARGET_IN_DOCUMENT)


class _Cause(NamedTuple):
    fits: pl.Expr
    why: str
    advice: str
    follows: tuple[str, ...] = ()


@detector
def _missed_replies(block: Block) -> Found:
    turns = block.turns
    if block.untrained_segments.any():
        segments = turns.segment[turns.replies]
        missed = turns.replies[block.untrained_segments[segments]]
        is_empty = turns.end[missed] <= turns.body[missed]
        yield at_tokens(REPLY_EMPTY, turns.end[missed[is_empty & turns.closed[missed]]])
        missed = missed[~is_empty]
        yield Marks(REPLY_MISSED, turns.body[missed], turns.end[missed])


@detector
def _documents(block: Block) -> Found:
    rows = block.rows
    if rows.marks or rows.vocabulary.markers or rows.vocabulary.size is None:
        return
    stops = rows.landmarks.where_id(rows.vocabulary.eos)
    row = rows.landmarks.row_of(stops)
    is_inner = (row[1:] == row[:-1]) & (np.diff(stops) > 2) & rows.labelled[row[1:]]
    starts, ends = stops[:-1][is_inner] + 1, stops[1:][is_inner] + 1
    yield Marks(DOCUMENT, starts, ends)
    is_bare = rows.trained_between(starts, ends) == 0
    yield Marks(NO_TARGET_IN_DOCUMENT, starts[is_bare], ends[is_bare])


def _without_target(scan: Scan) -> Pieces:
    signs, found = [shapes.NO_TARGET], scan.counts.signs
    if not scan.chunked:
        signs.append(shapes.NO_TARGET_AT_EDGE)
    elif found[NO_TARGET_IN_DOCUMENT] < PROMPTS_AMONG_DOCUMENTS * found[DOCUMENT]:
        signs.append(NO_TARGET_IN_DOCUMENT)
    rows = scan.showing(*signs).where(~pl.col("side").is_in([CHOSEN, REJECTED]))
    if len(rows) and scan.counts.unplaced_rows:
        # A filler row is a masked copy of another row of its batch.
        bare = rows.filter(targets=0, slot=-1)
        trained = scan.kept.matching(bare, _PLACE).filter(pl.col("targets") > 0, slot=-1)
        copies = bare.join(trained, [*_PLACE, "digest"], "semi")
        rows = rows.changed(lambda own: own.join(copies, KEY, "anti", maintain_order="left"))
    return rows


def _is_cut_to_its_prompt(scan: Scan) -> pl.Expr:
    if scan.chunked:
        return pl.lit(False)
    if scan.counts.turns:
        return scan.at_limit & shows(shapes.NO_REPLY)
    # Only where other samples have masked prompts, and more are at the limit than their lengths would explain.
    return scan.at_limit & (scan.has_prompts and scan.piles_up)


def _causes(scan: Scan) -> list[_Cause]:
    """A row has the first that fits."""
    return [
        _Cause(
            shows(shapes.UNKNOWN_ROLE),
            "the masker does not know their roles",
            "rename the roles before masking",
            ("role-unknown",),
        ),
        _Cause(
            shows(REPLY_MISSED),
            "a reply is there, but the masker missed it",
            "look for the reply's header in the tokens as they are in context, or mask with the template's own spans",
        ),
        _Cause(
            (pl.col("targets") == 0) & (scan.chunked and scan.counts.targets > 0),
            f"masked text fills all {scan.longest:,} tokens",
            "drop or shorten prompts that are longer than a pack, or drop packs with no target",
        ),
        _Cause(
            _is_cut_to_its_prompt(scan),
            f"truncation at {scan.cut_length:,} tokens leaves only the prompt",
            "raise the length limit, cut the prompt instead of the reply, or drop these samples",
        ),
        _Cause(shows(REPLY_EMPTY), "the reply is empty", "name the column that holds the replies, or drop these"),
        _Cause(shows(shapes.NO_REPLY), "there is no reply", "drop conversations with no reply, or add one"),
        _Cause(pl.lit(True), "every label is masked", "mend the code that masks labels, or drop these samples"),
    ]


def _findings(run: Run, scan: Scan, rows: Pieces) -> Iterator[Finding]:
    batches = _count_batches(_empty_batches(scan))
    notes = [f"{count_of(batches, 'batch')} had no target at all, so a mean loss there is NaN or 0"] if batches else []
    for cause in _causes(scan):
        faulty, rows = FaultyRows(run, scan, rows.where(cause.fits)), rows.where(~cause.fits)
        if not faulty:
            continue
        verbs, follows, advice = ("has", "have"), cause.follows, cause.advice
        if faulty.rows.total(pl.col("targets") > 0):
            verbs, follows = ("holds a sample with", "hold a sample with"), (*follows, "pack-boundary")
        if scan.trains_only_padding:
            follows, advice = (*follows, "padding-trained"), "choose targets among the real tokens, not the padding"
        elif scan.slips_into_padding and faulty.all_show(PADDING_TRAINED):  # their labels lie in the padding
            follows, advice = (*follows, "padding-trained"), "pad the labels and their mask on the side of the inputs"
        yield faulty.finding(
            f"{faulty.subject(*verbs)} no target: {cause.why}",
            faulty.excerpt("no label here is trained", REPLY_MISSED, REPLY_EMPTY, *_NO_TARGET),
            notes=notes,
            help=advice,
            follows=follows,
        )
        notes = []


def _outer_batches(rows: pl.DataFrame) -> pl.DataFrame:
    """The first and the last of a group, each once. A batch's rows are neighbours, so only these go on in another."""
    return pl.concat([rows.head(1), rows.tail(1)]).select(_PLACE).unique()


def _count_batches(rows: Pieces) -> int:
    outer = rows.collect(_outer_batches, *_PLACE)
    return sum(rows.map(pl.DataFrame.n_unique, *_PLACE)) - (len(outer) - outer.n_unique())


def _empty_batches(scan: Scan) -> Pieces:
    """The rows of batches that have labels and no target."""
    targets = pl.col("targets")
    if not scan.kept.total(targets == 0):
        return scan.kept.head(0)
    trained = scan.kept.collect(lambda rows: _outer_batches(rows.filter(targets > 0)), *_PLACE, "targets")

    def empty(rows: pl.DataFrame) -> pl.DataFrame:
        bare = rows.filter(targets == 0, pl.col("length") > 0)
        others = pl.concat([trained, rows.select(*_PLACE, "targets").filter(targets > 0).select(_PLACE)])
        return bare.join(others, _PLACE, "anti", maintain_order="left") if len(bare) else bare

    return scan.kept.changed(empty)


def _verified(run: Run, scan: Scan) -> Verified:
    counts, targets = scan.counts, pl.col("targets")
    share = f"{percent(counts.targets, counts.labelled_tokens)} of positions"
    if not scan.labelling.generative:
        return verified(scan, f"every batch has targets ({share})", counts.labelled_rows)
    least, bare = scan.kept.least(targets.filter(targets > 0)), scan.kept.total(targets == 0)
    subject, others = all_of(*total_of(run, scan), "has", "have"), ""
    if bare:
        subject = f"{counts.labelled_rows - bare:,} of {count_of(counts.labelled_rows, 'row')} have"
        others = "; the others are fillers, or have under two tokens"
    statement = f"{subject} targets ({share}, at least {least or 0:,} a {scan.noun}){others}"
    # An encoder's rows have no labels of their own.
    checked = counts.rows if scan.labelling.convention == "seq2seq" else counts.labelled_rows
    return verified(scan, f"labels are not all masked: {statement}", checked, is_headline=scan.loader.phase == "train")


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    labelling, counts = scan.labelling, scan.counts
    if labelling.convention == "no labels" or (
        labelling.convention == "unknown" and scan.kept.total(pl.col("side") == DECODER)
    ):
        yield without_labels(scan)
    elif scan.sliced:
        yield skipped(scan, "delivers context-parallel slices, which need not have targets")
    elif labelling.generative and len(rows := _without_target(scan)):
        yield from _findings(run, scan, rows)
    elif not labelling.generative and (faulty := FaultyRows(run, scan, _empty_batches(scan))):
        yield faulty.finding(
            f"{faulty.subject('is in a batch', 'are in batches')} with no target at all",
            faulty.excerpt("no label in its batch is trained"),
            severity="warning",
            help="a mean loss over no targets is NaN: use larger batches, or skip such a batch",
            follows=("padding-trained",) if scan.trains_only_padding else (),
        )
    elif labelling.pairs and scan.has(shapes.NO_TARGET):
        yield inapplicable(scan, "delivers pairs, whose sides `identical-pair` judges")
    elif labelling.convention == "unknown" and scan.has(shapes.NO_TARGET):
        yield skipped(scan, "has samples with no target, and labels of a kind in which that may be right")
    elif labelling.convention != "seq2seq" and counts.labelled_rows < counts.rows:
        yield skipped(scan, f"has {count_of(counts.rows - counts.labelled_rows, 'row')} with no labels or loss mask")
    elif not counts.targets:
        yield skipped(scan, "has no row that is long enough to have a target")
    else:
        yield _verified(run, scan)


@rule
def masked_labels(run: Run) -> Iterator[Outcome]:
    """A sample, a pack or a whole batch has nothing to train on.

    ## What it checks

    Labels are turned into targets first: with aligned labels, nothing predicts a sample's first token. Every sample
    must then have a target, inside packs too. In masked LM and token classification, every batch must have one. A
    loss mask under an unusual name is read too, where the loss was not seen to take the labels as they are.

    ## Usual causes

    - The length limit cuts the sample before its reply.
    - The masker searches for a marker that is tokenized differently in context, or that is another model's.
    - The conversation has no reply.
    - A prompt is longer than a pack.

    ## How to fix it

    The finding names the cause. Raise the limit or cut the prompt, mask with the template's own spans, or drop the
    samples. torch prints only three values from each end of a long tensor, so labels that print as -100 may be fine.

    ## What it leaves alone

    A prompt that is masked, however long; a short row that drew no mask in masked LM; context-parallel shards; filler
    rows; a piece of a sample that packing cut. `identical-pair` judges preference pairs.
    """
    return judge_scans(run, _judge, reads_labels=True)

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, pass_keys
from ranktrace_analyzer.derived.ranks.failures import fatal_failures
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Marks, Sign, at_tokens, detector
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.roles import ASSISTANT
from ranktrace_analyzer.findings.wording import count_of, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, skipped, verified, without_labels

PLACEHOLDERS = Sign()  # a run of them
TRAINED_PLACEHOLDER = Sign()
ENDS_IN_PLACEHOLDER = Sign()
CLOSING_TOKENS = 3  # after a picture that a model is to make: the end of the image, of the turn and of the text


@detector
def _placeholders(block: Block) -> Found:
    rows, turns, places = block.rows, block.turns, block.rows.landmarks.placeholders
    if not len(places):
        return
    begins = np.diff(places, prepend=-2) > 1
    ends = places[np.roll(begins, -1)] + 1
    yield Marks(PLACEHOLDERS, places[begins], ends)
    row = rows.landmarks.row_of(places)
    yield at_tokens(ENDS_IN_PLACEHOLDER, places[places + 1 == rows.offsets[1:][row]])
    # Those in a reply, or at the end of a text, are what a model that draws is to write.
    if len(turns):
        is_output = turns.role[(turns.header.searchsorted(places, "right") - 1).clip(0)] == ASSISTANT
    else:
        is_output = rows.end[row] - ends[np.cumsum(begins) - 1] <= CLOSING_TOKENS
    is_target = rows.labelled[row] & rows.is_trained(places) & (places > rows.start[row])
    yield at_tokens(TRAINED_PLACEHOLDER, places[is_target & ~is_output])


def _ranks_that_raised(run: Run, loader: Loader) -> list[int]:
    """Those whose model complained that its placeholders and features differ."""
    own = pass_keys(loader)
    failures = [each for each in fatal_failures(run) if "media-count" in each.event.signs and each.rank is not None]
    return [each.rank or 0 for each in failures if (each.rank, each.event.place[0]) in own]


def _cut(run: Run, scan: Scan, has_raised: bool) -> Finding | None:
    rows = scan.showing(ENDS_IN_PLACEHOLDER).where(pl.col("length") == scan.longest)
    # In some formats every row ends with its picture.
    is_format = len(scan.showing(ENDS_IN_PLACEHOLDER)) > len(rows) or len(rows) == scan.counts.rows
    if not len(rows) or (is_format and not has_raised):
        return None
    faulty = FaultyRows(run, scan, rows)
    return faulty.finding(
        f"{faulty.subject('is', 'are')} cut at {count_of(scan.longest, 'token')}, inside the placeholders of an image "
        "or a sound",
        faulty.excerpt("it ends here", ENDS_IN_PLACEHOLDER),
        severity="error" if has_raised else "warning",
        notes=["the model raised because it had more features than placeholders"] if has_raised else [],
        help="do not truncate rows that hold media: raise the length limit, or make the images smaller",
    )


def _miscounted(scan: Scan, ranks: list[int]) -> Finding:
    return Finding(
        "the model raised because a batch's placeholders do not match its images or sounds",
        ranks=ranks,
        dataset=scan.loader.name,
        where=f"{scan.loader.site}, {scan.loader.name} loader, rank {ranks[0]}",
        help="let the model's own processor expand each placeholder, give each image one, and do not truncate them",
    )


def _trained(run: Run, scan: Scan) -> Finding | None:
    if not (faulty := FaultyRows(run, scan, scan.showing(TRAINED_PLACEHOLDER))):
        return None
    count, targets = scan.counts.signs[TRAINED_PLACEHOLDER], scan.counts.targets
    return faulty.finding(
        f"{faulty.subject('is', 'are')} trained to write the placeholders of an image or a sound",
        faulty.excerpt("trained, though the model must never write it", TRAINED_PLACEHOLDER),
        severity="warning",
        notes=[f"they are {count:,} of {count_of(targets, 'target')} ({percent(count, targets)})"],
        help="set the labels to -100 wherever the input is a placeholder",
    )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    ranks = _ranks_that_raised(run, scan.loader)
    cut = _cut(run, scan, bool(ranks)) or (_miscounted(scan, ranks) if ranks else None)
    # A model may itself leave out the positions that its features take.
    is_scored = scan.labelling.causal and (scan.consumer.losses or scan.consumer.token_losses)
    if findings := [each for each in (cut, _trained(run, scan) if is_scored else None) if each]:
        yield from findings
    elif not scan.has(PLACEHOLDERS):
        yield inapplicable(scan, "has no ids that a model's configuration gives to images or sounds")
    elif not scan.labelling.causal:
        yield without_labels(scan)
    elif scan.has(TRAINED_PLACEHOLDER):
        yield skipped(scan, "has labels on placeholders, and no loss was seen to take the labels as they are")
    else:
        runs = count_of(scan.counts.signs[PLACEHOLDERS], "run")
        yield verified(scan, f"no input's placeholder is a target or ends a cut row: {runs} in {how_many(run, scan)}")


@rule
def media_placeholders(run: Run) -> Iterator[Outcome]:
    """The placeholders of images or sounds are trained, or do not match their features.

    ## What it checks

    The ids that the model's configuration gives to images, video and audio. None may be a target of the loss, and no
    row may be cut inside a run of them. If the model raises because their count differs from that of its features,
    the finding names the rows that were cut.

    ## Usual causes

    - The labels are a copy of the input ids, with only the padding masked.
    - `max_length` cuts the text, and the pixels stay whole.
    - The text has another number of placeholders than the sample has images.

    ## How to fix it

    Set the labels to -100 at the placeholders. Do not truncate rows that hold media.

    ## What it leaves alone

    Placeholders in a reply or at the end of a text, which a model that draws is meant to write.
    """
    return judge_scans(run, _judge, reads_ids=True, reads_labels=True)

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.events import Attention
from ranktrace_analyzer.derived.loaders.epochs import events_of
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.rows import MARKS, distinct
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of, join_words, some_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows
from ranktrace_analyzer.rules.tokens.judging import inapplicable, judge_scans, skipped, verified

_NAMES = dict(zip(MARKS, ("position ids", "segment ids", "cu_seqlens")))
# Two kinds of boundary disagree.
_DISAGREEMENTS = {Sign(): pair for pair in itertools.combinations(MARKS, 2)}


@detector
def _disagreements(block: Block) -> Found:
    marks = block.rows.marks
    for sign, names in _DISAGREEMENTS.items():
        if set(names) <= marks.keys():
            one, other = (distinct(marks[name]) for name in names)
            if not np.array_equal(one, other):
                yield at_tokens(sign, np.setxor1d(one, other, True))


def _kinds(scan: Scan) -> list[str]:
    """The kinds of boundary in use. Positions or segment ids that never change inside a row mark nothing."""
    counts = scan.counts
    return [
        name for name in MARKS if counts.inner_boundaries[name] > 0 or (name == "cu_starts" and counts.boundaries[name])
    ]


def _disagreement(faulty: FaultyRows, signs: list[Sign]) -> Finding:
    shown = next(each for each in signs if faulty.marked(each))
    at, _ = faulty.marked(shown) or (0, 0)
    names, marks = _DISAGREEMENTS[shown], faulty.witness_rows.marks
    having, lacking = (_NAMES[name] for name in sorted(names, key=lambda name: at not in marks[name]))
    return faulty.finding(
        f"in {faulty.subject()}, {' and '.join(_NAMES[name] for name in names)} disagree on where samples begin",
        faulty.excerpt(f"by the {having} a sample begins here, but not by the {lacking}", shown),
        notes=["attention or positions then run from one sample into the next"],
        help="make every kind of boundary from one list of lengths, after any truncation",
    )


def _cause(scan: Scan, crossed: list[Attention]) -> tuple[str, str]:
    if 2 * sum(each.nearly for each in crossed) > sum(each.crossed for each in crossed):
        return "it is cut one token away from where they begin", "make the mask's blocks begin where positions restart"
    if any(each.masked for each in crossed):
        return "it is cut at other places", "make the mask and the position ids from one list of lengths"
    if "positions" not in scan.consumer.arguments:
        return "the model was given no `position_ids`", "pass them to the model, or give it a block-diagonal mask"
    if "mask" in scan.consumer.arguments:
        advice = "leave `attention_mask` out, so that the model goes by the position ids, or make it block-diagonal"
        return "the model was given position ids, and a mask that does not part them", advice
    return "the model's attention does not go by its position ids", "give it a block-diagonal mask"


def _crossing(run: Run, scan: Scan, watched: list[Attention]) -> Finding | None:
    crossed = [each for each in watched if each.crossed]
    places = [(each.rank, each.pass_id, each.batch, row) for each in crossed for row in each.rows]
    rows = scan.kept.matching(pl.DataFrame(places, dict.fromkeys(KEY[:4], pl.Int32), orient="row"), KEY[:4])
    if not len(rows):
        return None
    says, advice = _cause(scan, crossed)
    count, total = sum(each.crossed for each in crossed), sum(each.boundaries for each in watched)
    boundaries = some_of(count, count_of(total, "boundary", "boundaries"), total)
    return FaultyRows(run, scan, rows).finding(
        f"attention runs from one packed sample into the next: {says}",
        severity="warning",
        notes=[f"it crosses {boundaries} in the {count_of(len(watched), 'batch')} whose attention was watched"],
        help=advice,
        kind="attention",
    )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not (kinds := _kinds(scan)):
        yield inapplicable(scan, "marks no packs with position ids, segment ids or cu_seqlens")
        return
    signs = [sign for sign, names in _DISAGREEMENTS.items() if set(names) <= set(kinds)]
    if faulty := FaultyRows(run, scan, scan.showing(*signs)):
        yield _disagreement(faulty, signs)
    if faulty := FaultyRows(run, scan, scan.showing(shapes.OVERFLOW)):
        beyond = int(faulty.witness_rows.column("overflow")[0])
        yield faulty.finding(
            f"in {faulty.subject()}, cu_seqlens reaches past the end of the tokens",
            faulty.excerpt(f"the row ends here, and cu_seqlens claims {count_of(beyond, 'token')} more"),
            help="cut cu_seqlens where the row is cut, or pack no more than fits",
        )
    if scan.has(*signs, shapes.OVERFLOW):
        return
    watched = events_of(run, scan.loader, Attention)
    if finding := _crossing(run, scan, watched):
        yield finding
    elif watched and not any(each.crossed for each in watched):
        statement = f"attention is cut where each sample begins, in the {count_of(len(watched), 'batch')} watched"
        yield Verified(statement, scan.loader.name, len(watched), scan.loader.batches, "sampled")
    elif not signs:
        yield skipped(scan, f"marks packs only with {_NAMES[kinds[0]]}, and its attention was not seen")
    if signs and not finding:
        names = join_words([_NAMES[name] for name in kinds])
        statement = f"{names} agree on {count_of(scan.counts.segments, 'segment')}"
        yield verified(scan, statement if watched else f"{statement}; attention was not seen", scan.counts.rows)


@rule
def pack_boundary(run: Run) -> Iterator[Outcome]:
    """Attention crosses the samples of a pack, its kinds of boundary disagree, or it overflows its row.

    ## What it checks

    Where a batch marks its samples in more than one way, all must give the same starts. `cu_seqlens` must not reach
    past the tokens. On the first 8 batches of a pass and every 128th, the loss's graph shows whether the last attention
    layer let each sample's first token see the token before it. That takes position ids, and torch's own attention.

    ## Usual causes

    - `cu_seqlens` was made before BOS or EOS was added, or before the row was cut.
    - An attention mask of all ones makes a transformers model disregard the position ids.
    - The position ids are never passed to the model.
    - A collator makes new position ids for some packs.

    ## How to fix it

    Make every kind of boundary from one list of lengths, after any truncation. With position ids, pass no mask.

    ## What it leaves alone

    Packs whose positions never restart, as in pretraining; attention masks that hold 1, 2, 3; one-token segments; a
    padded tail; `cu_seqlens` that is padded to a fixed size.
    """
    return judge_scans(run, _judge)

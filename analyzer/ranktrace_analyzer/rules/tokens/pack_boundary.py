import itertools
from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.rows import MARKS, distinct
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_tokens, detector
from ranktrace_analyzer.findings.outcomes import Finding, Outcome
from ranktrace_analyzer.findings.wording import count_of, join_words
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
    if not signs:
        yield skipped(scan, f"marks packs only with {_NAMES[kinds[0]]}, so there is nothing to compare")
    elif not scan.has(*signs, shapes.OVERFLOW):
        names = join_words([_NAMES[name] for name in kinds])
        yield verified(scan, f"{names} agree on {count_of(scan.counts.segments, 'segment')}", scan.counts.rows)


@rule
def pack_boundary(run: Run) -> Iterator[Outcome]:
    """Position ids, segment ids and `cu_seqlens` disagree about a pack, or a pack overflows its row.

    ## What it checks

    Where a batch marks its samples in more than one way, all must give the same starts. `cu_seqlens` must not reach
    past the tokens.

    ## Usual causes

    - `cu_seqlens` was made before BOS or EOS was added, or before the row was cut.
    - A collator makes new position ids for some packs.

    ## How to fix it

    Make every kind of boundary from one list of lengths, after any truncation.

    ## What it leaves alone

    Packs whose positions never restart, as in pretraining; attention masks that hold 1, 2, 3; one-token segments; a
    padded tail; `cu_seqlens` that is padded to a fixed size.
    """
    return judge_scans(run, _judge)

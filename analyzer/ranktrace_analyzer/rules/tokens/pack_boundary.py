from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.rows import MARKS
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import DISAGREEMENTS, Sign
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import Offenders, of_loader, skipped

_NAMES = dict(zip(MARKS, ("position ids", "segment ids", "cu_seqlens")))


def _kinds(scan: Scan) -> list[str]:
    """The kinds of boundary in use. Positions or segment ids that never change inside a row mark nothing."""
    return [name for name in MARKS if scan.sums[f"inner {name}"] > 0 or name == "cu_starts" and scan.sums[name]]


def _disagreement(run: Run, scan: Scan, signs: list[Sign]) -> Iterator[Finding]:
    if not (offenders := Offenders(run, scan, scan.showing(*signs))):
        return
    shown = next(each for each in signs if offenders.marked(each))
    at, _ = offenders.marked(shown) or (0, 0)
    names, marks = DISAGREEMENTS[shown], offenders.witness_rows.marks
    having, lacking = (_NAMES[name] for name in sorted(names, key=lambda name: at not in marks[name]))
    yield offenders.finding(
        f"in {offenders.subject()}, {' and '.join(_NAMES[name] for name in names)} disagree on where samples begin",
        offenders.excerpt(f"by the {having} a sample begins here, but not by the {lacking}", shown),
        notes=["attention or positions then run from one sample into the next"],
        help="make every kind of boundary from one list of lengths, after any truncation",
    )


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
    packed = [scan for scan in scans(run) if _kinds(scan)]
    if not packed:
        yield Skipped("no batch marks the samples of a pack with position ids, segment ids or cu_seqlens")
    for scan in packed:
        kinds = _kinds(scan)
        signs = [each for each, names in DISAGREEMENTS.items() if set(names) <= set(kinds)]
        findings = list(_disagreement(run, scan, signs))
        if offenders := Offenders(run, scan, scan.showing(Sign.OVERFLOW)):
            beyond = int(offenders.witness_rows.column("overflow")[0])
            finding = offenders.finding(
                f"in {offenders.subject()}, cu_seqlens reaches past the end of the tokens",
                offenders.excerpt(f"the row ends here, and cu_seqlens claims {count_of(beyond, 'token')} more"),
                help="cut cu_seqlens where the row is cut, or pack no more than fits",
            )
            findings.append(finding)
        yield from findings
        if not signs:
            yield skipped(scan, f"marks packs only with {_NAMES[kinds[0]]}, so there is nothing to compare")
        elif not findings:
            segments = count_of(scan.sums["segments"], "segment")
            yield Verified(f"{join_words([_NAMES[name] for name in kinds])} agree on {segments}{of_loader(run, scan)}")

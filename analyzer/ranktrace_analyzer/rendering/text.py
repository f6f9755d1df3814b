"""Reports for a terminal. They read as well without colour, pasted into an issue."""

import textwrap
from collections import defaultdict

import click

from ranktrace_analyzer.findings.outcomes import Finding, Verified
from ranktrace_analyzer.findings.report import Checked
from ranktrace_analyzer.findings.wording import count_of, join_words, printable
from ranktrace_analyzer.rendering.text_evidence import WIDTH, render_evidence

BRIEF_LINES = 14
_NOTE_LINES, _REMARK_LINES, _NAMED_RULES = 3, 3, 3
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_VERDICT_COLOURS = {"clean": "green", "faults": "red", "inconclusive": "yellow"}


def _wrap(lead: str, text: str, indent: int | None = None) -> list[str]:
    hanging = " " * (len(lead) if indent is None else indent)
    lines = textwrap.wrap(
        printable(text), WIDTH, initial_indent=lead, subsequent_indent=hanging, break_on_hyphens=False
    )
    return lines or [lead]


def finding_notes(finding: Finding) -> list[str]:
    follows = [f"this follows from {finding.cause}"] if finding.cause else []
    carried = ["found in the full run; this bundle holds too little to show it again"] if finding.carried else []
    return [*follows, *finding.notes, *carried]


def render_finding(finding: Finding, attempts: int = 1) -> str:
    head = printable(f"{finding.severity}[{finding.rule}]")
    lines = [f"{click.style(head, _COLOURS[finding.severity], bold=True)}: {printable(finding.message)}"]
    if where := ", ".join(filter(None, [f"attempt {finding.attempt}" if attempts > 1 else "", finding.where])):
        lines.append(f"  --> {printable(where)}")
    # A consequence needs no witness of its own.
    for evidence in [] if finding.cause else finding.evidence:
        lines += ["   |", *(f"   | {line}".rstrip() for line in render_evidence(evidence))]
    if finding.evidence and not finding.cause:
        lines.append("   |")
    for note in finding_notes(finding):
        lines += _wrap("   = note: ", note)
    if finding.help and not finding.cause:
        lines += _wrap("   = help: ", finding.help)
    return "\n".join(lines)


def skipped_by_reason(report: Checked) -> dict[str, list[str]]:
    """What the trace could not show, and the rules that this hindered. What kept a rule from passing comes first."""
    found: dict[str, list[str]] = defaultdict(list)
    for result in sorted(report.rules, key=lambda result: result.status != "skipped"):
        is_partial = result.status != "skipped" or bool(result.coverage)
        # A loader that a rule does not apply to is worth naming only if the rule would have passed without it.
        skips = result.blind_spots or (result.skips if result.status == "skipped" and result.coverage else [])
        for reason in dict.fromkeys(map(str, skips)):
            found[reason].append(f"{result.rule} (in part)" if is_partial else result.rule)
    return found


def summary_line(report: Checked) -> str:
    """What follows the verdict: the findings by severity, and how many rules ran."""
    severities = [finding.severity for finding in report.findings]
    counts = [count_of(severities.count(severity), severity) for severity in _COLOURS if severity in severities]
    ran = sum(result.status != "skipped" for result in report.rules)
    window = f" in {report.steps}" if report.steps else ""
    return f"{join_words(counts) or 'no findings'}{window}; {ran} of {count_of(len(report.rules), 'rule')} ran"


def render_section(title: str, entries: list[str]) -> str:
    lines = (line for entry in entries for line in _wrap("  ", entry, indent=6))
    return "\n".join([click.style(title, bold=True), *lines])


def _counted(verified: Verified) -> str:
    if verified.checked is None or verified.of is None:
        return verified.statement
    return f"{verified.statement} [{verified.basis} {verified.checked:,} of {verified.of:,}]"


def _every_rule(report: Checked) -> list[str]:
    apart: dict[str, list[str]] = defaultdict(list)
    for result in report.rules:
        if not result.applies:
            apart[result.unchecked[0] if result.unchecked else ""].append(result.rule)
    sections = {
        "Seen": report.seen,
        "Verified": [f"{result.rule}: {_counted(each)}" for result in report.rules for each in result.coverage],
        "Not checked": [f"{', '.join(rules)}: {reason}" for reason, rules in skipped_by_reason(report).items()],
        "Does not apply": [f"{', '.join(rules)}: {reason}" for reason, rules in apart.items()],
        "Incomplete": report.doubts,
    }
    blocks = [render_section(title, entries) for title, entries in sections.items() if entries]
    return blocks + ["\n".join(_wrap("", remark)) for remark in report.remarks]


def _within(entries: list[list[str]], room: int, rest: str) -> list[str]:
    """The lines of the first entries that fit, and a line for the others. `rest` has a place for their number."""
    lines: list[str] = []
    for shown, entry in enumerate(entries):
        is_last = shown == len(entries) - 1
        if len(lines) + len(entry) > room - (not is_last):
            return [*lines, rest.format(len(entries) - shown)]
        lines += entry
    return lines


def _one_line(text: str) -> str:
    text = printable(text)
    return text if len(text) <= WIDTH else f"{text[: WIDTH - 4]} ..."


def _name_rules(rules: list[str]) -> str:
    if len(rules) > _NAMED_RULES:
        return f"{', '.join(rules[: _NAMED_RULES - 1])} and {len(rules) - _NAMED_RULES + 1} more rules"
    return ", ".join(rules)


def _in_brief(report: Checked, notes: list[Finding]) -> list[str]:
    """All but the verdict of a clean run fits in BRIEF_LINES."""
    headlines = [[_one_line(f"note[{note.rule}]: {note.message}")] for note in notes]
    lines = _within(headlines, _NOTE_LINES, "and {:,} more notes")
    headline = [each.statement for result in report.rules for each in result.coverage if each.is_headline]
    seen = [*report.seen, *headline[:1]]
    lines += [_one_line(("  " if at else "Seen: ") + fact) for at, fact in enumerate(seen)]
    remarks = _within([_wrap("", remark) for remark in report.remarks], _REMARK_LINES, "and {:,} more remarks")
    skips = [_wrap("  ", f"{_name_rules(rules)}: {why}", 6) for why, rules in skipped_by_reason(report).items()]
    if skips:
        lines.append(f"Not checked in {report.steps}:" if report.steps else "Not checked:")
        lines += _within(skips, BRIEF_LINES - len(lines) - len(remarks), "  and {:,} more")
    lines += [line for doubt in report.doubts for line in _wrap("Incomplete: ", doubt, 6)]
    return lines + remarks


def _verdict_line(report: Checked) -> str:
    return f"{click.style(report.verdict, _VERDICT_COLOURS[report.verdict], bold=True)}: {summary_line(report)}"


def render_summary(report: Checked) -> str:
    """All but the findings."""
    return "\n".join([*_in_brief(report, []), _verdict_line(report)])


def render_report(report: Checked, colour: bool = False, verbose: bool = False) -> str:
    notes = report.findings if report.verdict == "clean" and not verbose else []
    blocks = [] if notes else [render_finding(finding, report.attempts) for finding in report.findings]
    verdict = _verdict_line(report)
    if verbose:
        blocks += [*_every_rule(report), verdict]
    else:
        blocks.append("\n".join([*_in_brief(report, notes), f"{verdict}; --verbose gives each"]))
    text = "\n\n".join(blocks)
    return text if colour else click.unstyle(text)

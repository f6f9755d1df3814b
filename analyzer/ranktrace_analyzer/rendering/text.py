"""Reports for a terminal. They read as well without colour, pasted into an issue."""

import textwrap
from collections import defaultdict

import click

from ranktrace_analyzer.checking.checker import Report
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of, join_words, printable
from ranktrace_analyzer.rendering.text_evidence import WIDTH, render_evidence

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


def skipped_by_reason(report: Report) -> dict[str, list[str]]:
    found = defaultdict(list)
    for result in report.rules:
        for reason in result.unchecked:
            found[reason].append(result.rule if result.status == "skipped" else f"{result.rule} (in part)")
    return found


def summary_line(report: Report) -> str:
    """What follows the verdict: the findings by severity, and how many rules ran."""
    severities = [finding.severity for finding in report.findings]
    counts = [count_of(severities.count(severity), severity) for severity in _COLOURS if severity in severities]
    ran = sum(result.status != "skipped" for result in report.rules)
    return f"{join_words(counts) or 'no findings'}; {ran} of {count_of(len(report.rules), 'rule')} ran"


def render_section(title: str, entries: list[str]) -> str:
    lines = (line for entry in entries for line in _wrap("  ", entry, indent=6))
    return "\n".join([click.style(title, bold=True), *lines])


def render_report(report: Report, colour: bool = False) -> str:
    blocks = [render_finding(finding, report.attempts) for finding in report.findings]
    verified = [(result.rule, statement) for result in report.rules for statement in result.verified]
    sections = {
        "Verified": [f"{rule}: {statement}" for rule, statement in verified],
        "Not checked": [f"{', '.join(rules)}: {reason}" for reason, rules in skipped_by_reason(report).items()],
        "Incomplete": report.doubts,
    }
    blocks += [render_section(title, entries) for title, entries in sections.items() if entries]
    blocks += ["\n".join(_wrap("", remark)) for remark in report.remarks]
    verdict = click.style(report.verdict, _VERDICT_COLOURS[report.verdict], bold=True)
    text = "\n\n".join([*blocks, f"{verdict}: {summary_line(report)}"])
    return text if colour else click.unstyle(text)

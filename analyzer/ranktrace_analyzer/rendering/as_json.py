"""Reports as JSON."""

import dataclasses
from typing import Any

from ranktrace_analyzer.checking.checker import Report
from ranktrace_analyzer.findings.evidence import Evidence
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified


def evidence_as_json(evidence: list[Evidence]) -> list[dict[str, Any]]:
    return [{"kind": type(each).__name__.lower(), **dataclasses.asdict(each)} for each in evidence]


def _finding(finding: Finding) -> dict[str, Any]:
    fields = {"rule": finding.rule, "severity": finding.severity} | vars(finding)
    fields["evidence"] = evidence_as_json(finding.evidence)
    del fields["follows"]
    return fields


def outcomes_as_json(outcomes: list[Outcome]) -> dict[str, Any]:
    """For a bundle to carry."""
    return {
        "findings": [_finding(each) | {"follows": each.follows} for each in outcomes if isinstance(each, Finding)],
        "verified": [each.statement for each in outcomes if isinstance(each, Verified)],
        "skipped": [each.reason for each in outcomes if isinstance(each, Skipped)],
    }


def report_as_json(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "findings": [_finding(finding) for finding in report.findings],
        "rules": [vars(result) | {"reason": result.reason} for result in report.rules],
        "doubts": report.doubts,
        "remarks": report.remarks,
        "attempts": report.attempts,
    }

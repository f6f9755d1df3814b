"""Reports as JSON."""

import dataclasses
from typing import Any

from ranktrace_analyzer.checking import Report
from ranktrace_analyzer.findings import Finding


def _finding(finding: Finding) -> dict[str, Any]:
    fields = {"rule": finding.rule, "severity": finding.severity} | vars(finding)
    fields["evidence"] = [
        {"kind": type(each).__name__.lower(), **dataclasses.asdict(each)} for each in finding.evidence
    ]
    del fields["follows"]
    return fields


def report_as_json(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "findings": [_finding(finding) for finding in report.findings],
        "rules": [vars(result) | {"reason": result.reason} for result in report.rules],
        "doubts": report.doubts,
        "remarks": report.remarks,
        "attempts": report.attempts,
    }

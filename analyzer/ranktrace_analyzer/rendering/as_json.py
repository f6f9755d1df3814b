"""Reports as JSON."""

import dataclasses
from typing import Any

from ranktrace_analyzer.findings.evidence import Evidence
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.report import Checked, RuleResult


def evidence_as_json(evidence: list[Evidence]) -> list[dict[str, Any]]:
    return [{"kind": type(each).__name__.lower(), **dataclasses.asdict(each)} for each in evidence]


def _finding(finding: Finding) -> dict[str, Any]:
    fields = {"rule": finding.rule, "severity": finding.severity} | vars(finding)
    fields["evidence"] = evidence_as_json(finding.evidence)
    del fields["follows"], fields["kind"], fields["root"]
    return fields


def _skipped(skipped: Skipped) -> dict[str, Any]:
    return vars(skipped) | {"applies": not isinstance(skipped, Inapplicable)}


def _rule(result: RuleResult) -> dict[str, Any]:
    names = ("rule", "status", "reason", "applies", "verified", "unchecked", "broke")
    shown = ("loader", "checked", "of", "basis")
    coverage = [{name: getattr(each, name) for name in shown} for each in result.coverage]
    return {name: getattr(result, name) for name in names} | {"coverage": coverage}


def outcomes_as_json(outcomes: list[Outcome]) -> dict[str, Any]:
    """For a bundle to carry."""
    return {
        "findings": [_finding(each) | {"follows": each.follows} for each in outcomes if isinstance(each, Finding)],
        "verified": [vars(each) for each in outcomes if isinstance(each, Verified)],
        "skipped": [_skipped(each) for each in outcomes if isinstance(each, Skipped)],
    }


def report_as_json(report: Checked) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "findings": [_finding(finding) for finding in report.findings],
        "rules": [_rule(result) for result in report.rules],
        "seen": report.seen,
        "doubts": report.doubts,
        "remarks": report.remarks,
        "attempts": report.attempts,
        "steps": report.steps or None,
    }

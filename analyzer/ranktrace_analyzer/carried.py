"""The report that a bundle carries when it was cut to size, and so cannot be checked again."""

from collections.abc import Collection
from typing import Any

from ranktrace_analyzer.checking import Report, RuleResult, add_rule_doubts
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.evidence import Coverage, Evidence, Lines, Order, Strip, Table, Token
from ranktrace_analyzer.findings import Finding

MANIFEST = "bundle.json"

_KINDS = {kind.__name__.lower(): kind for kind in (Table, Lines, Strip, Order, Coverage)}


def _evidence(fields: dict[str, Any]) -> Evidence:
    fields = dict(fields)
    kind = _KINDS[fields.pop("kind")]
    if kind is Strip:
        fields["tokens"] = [Token(*token) for token in fields["tokens"]]
    return kind(**fields)


def _finding(fields: dict[str, Any]) -> Finding:
    if fields["severity"] not in ("error", "warning", "note"):
        raise ValueError("unknown severity")
    finding = Finding(**fields)
    finding.evidence, finding.carried = [_evidence(each) for each in fields["evidence"]], True
    return finding


def _result(fields: dict[str, Any]) -> RuleResult:
    if fields["status"] == "passed":
        why = "passed on the full run, which this bundle is too small to show"
        return RuleResult(fields["rule"], unchecked=[why])
    unchecked = list(map(str, fields["unchecked"]))
    return RuleResult(fields["rule"], "failed" if fields["status"] == "failed" else "skipped", unchecked=unchecked)


def carried_report(cut: dict[str, Any], chosen: Collection[str], required: Collection[str]) -> Report:
    try:
        full = cut["report"]
        findings = [_finding(fields) for fields in full["findings"] if fields["rule"] in chosen]
        results = [_result(fields) for fields in full["rules"] if fields["rule"] in chosen]
        doubts = [f"this bundle was cut to size: {cut['left_out']}", *map(str, full["doubts"])]
        remark = f"The verdict on the full run, when the bundle was made, was: {full['verdict']}."
        report = Report(findings, results, doubts, [remark], int(full["attempts"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise RanktraceError(f"{MANIFEST} is damaged: the findings that it carries cannot be read") from None
    add_rule_doubts(report, required)
    return report

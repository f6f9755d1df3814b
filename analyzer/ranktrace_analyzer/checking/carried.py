"""What a bundle carries because it cannot be checked again: some rules' outcomes, or all if it was cut to size."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ranktrace_analyzer.checking.checker import Report, add_rule_doubts
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.evidence import Coverage, Evidence, Lines, Order, Strip, Table, Token
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.report import RuleResult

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
    finding.follows = tuple(finding.follows)
    finding.evidence, finding.carried = [_evidence(each) for each in fields["evidence"]], True
    return finding


def _result(fields: dict[str, Any]) -> RuleResult:
    if fields["status"] == "passed":
        why = "passed on the full run, which this bundle is too small to show"
        return RuleResult(fields["rule"], skips=[Skipped(why)])
    kind = Skipped if fields.get("applies", True) else Inapplicable
    skips = [kind(str(reason)) for reason in fields["unchecked"]]
    return RuleResult(fields["rule"], "failed" if fields["status"] == "failed" else "skipped", skips=skips)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except KeyError, TypeError, ValueError, OverflowError, AttributeError:
        raise RanktraceError(f"{MANIFEST} is damaged: the findings that it carries cannot be read") from None


def _optional(value: Any, kind: type) -> Any:
    return None if value is None else kind(value)


def _verified(fields: dict[str, Any] | str) -> Verified:
    if isinstance(fields, str):  # before 0.3.0, a bundle carried only the words
        return Verified(fields, carried=True)
    checked, total = (_optional(fields[name], int) for name in ("checked", "of"))
    basis: Any = "sampled" if fields["basis"] == "sampled" else "observed"
    loader = _optional(fields["loader"], str)
    return Verified(str(fields["statement"]), loader, checked, total, basis, bool(fields["is_headline"]), carried=True)


def _skipped(fields: dict[str, Any] | str) -> Skipped:
    if isinstance(fields, str):
        return Skipped(fields)
    kind = Skipped if fields["applies"] else Inapplicable
    return kind(str(fields["reason"]), _optional(fields["loader"], str), str(fields["remedy"]))


def _outcomes(fields: dict[str, Any]) -> list[Outcome]:
    return [*map(_finding, fields["findings"]), *map(_verified, fields["verified"]), *map(_skipped, fields["skipped"])]


def carried_outcomes(manifest: dict[str, Any], run_id: str) -> dict[str, list[Outcome]]:
    """By rule, for one of a bundle's runs."""
    with _reading():
        return {rule: _outcomes(fields) for rule, fields in manifest.get("carried", {}).get(run_id, {}).items()}


def stated_window(manifest: dict[str, Any], run_id: str | None = None) -> range | None:
    """Of a bundle of some steps: those that were asked for, or what they hold of one of its runs."""
    try:
        ends = manifest.get("steps") if run_id is None else manifest.get("windows", {}).get(run_id)
        return None if ends is None else range(ends["start"], ends["stop"])
    except KeyError, TypeError, AttributeError:
        raise RanktraceError(f"{MANIFEST} is damaged: its window of steps cannot be read") from None


def without_quotations(cut: dict[str, Any], largest_index: int) -> dict[str, Any]:
    """The findings in a bundle of format 1 may quote names and record numbers. Their rules and ranks do not."""
    with _reading():
        findings: list[dict[str, Any]] = [
            {key: fields[key] for key in ("rule", "severity", "ranks", "dataset", "count", "attempt", "cause")}
            | {"message": "its words are left out, because a bundle of format 1 may quote data in them", "evidence": []}
            | {"samples": fields["samples"] if max(fields["samples"], default=0) <= largest_index else []}
            for fields in cut["report"]["findings"]
        ]
        return cut | {"report": cut["report"] | {"findings": findings}}


def carried_report(cut: dict[str, Any], chosen: Collection[str], required: Collection[str]) -> Report:
    with _reading():
        full = cut["report"]
        findings = [_finding(fields) for fields in full["findings"] if fields["rule"] in chosen]
        results = [_result(fields) for fields in full["rules"] if fields["rule"] in chosen]
        doubts = [f"this bundle was cut to size: {cut['left_out']}", *map(str, full["doubts"])]
        remark = f"The verdict on the full run, when the bundle was made, was: {full['verdict']}."
        report = Report(
            findings, results, doubts, [remark], int(full["attempts"]), list(map(str, full.get("seen", ())))
        )
    add_rule_doubts(report, required)
    return report

"""Runs rules and comes to a verdict."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import Rule

Verdict = Literal["clean", "faults", "inconclusive"]
_SEVERITIES = ("error", "warning", "note")


@dataclass
class RuleResult:
    rule: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    verified: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    broke: bool = False  # the rule itself raised

    @property
    def reason(self) -> str:
        unchecked = self.unchecked if self.status == "skipped" else [f"not checked: {why}" for why in self.unchecked]
        return "; ".join([*self.verified, *unchecked])


@dataclass
class Report:
    """The result of checking a trace. It prints as `ranktrace check` does."""

    findings: list[Finding]
    rules: list[RuleResult]
    doubts: list[str]  # why it cannot be called clean
    remarks: list[str] = field(default_factory=list)
    attempts: int = 1

    @property
    def faults(self) -> list[Finding]:
        """The errors and warnings."""
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def verdict(self) -> Verdict:
        return "faults" if self.faults else "inconclusive" if self.doubts else "clean"

    @property
    def exit_code(self) -> int:
        if any(result.broke for result in self.rules):
            return 2
        return {"clean": 0, "faults": 1, "inconclusive": 3}[self.verdict]

    def __repr__(self) -> str:
        from ranktrace_analyzer.rendering.text import render_report

        return render_report(self)


def _of_kind(kind: type, outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if isinstance(outcome, kind)]


def _shareable(full: list[Outcome], bundled: list[Outcome]) -> list[Outcome]:
    """What may be shared of a rule that tells of values, given what it says of the trace and of its bundle."""
    findings = [outcome for outcome in full if isinstance(outcome, Finding)]
    # A note that structure alone does not show is about the data, as one on a dataset's own duplicates is.
    if not _of_kind(Finding, bundled):
        findings = [finding for finding in findings if finding.severity != "note"]
    if findings:
        return list(findings)
    if _of_kind(Finding, bundled) or (_of_kind(Verified, bundled) and not _of_kind(Verified, full)):
        return [Skipped(NEEDS_VALUES)]
    return bundled


def outcomes_of(rule: Rule, run: Run) -> Iterable[Outcome]:
    if rule.name in run.carried:
        return run.carried[rule.name]
    if rule.tells_of_values and run.as_bundle is not None:
        return _shareable(list(rule.check(run)), list(rule.check(run.as_bundle)))
    return rule.check(run)


def _run_rule(rule: Rule, run: Run, result: RuleResult) -> list[Finding]:
    outcomes: list[Outcome] = []
    try:
        outcomes.extend(outcomes_of(rule, run))
    except RanktraceError:
        raise
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in polars is not an Exception
        result.broke = True
        outcomes.append(Skipped(f"the rule itself failed with {type(error).__name__}: {str(error)[:200]}"))
    for outcome in outcomes:
        if isinstance(outcome, Verified):
            statement = f"{outcome.statement} (seen in the trace)" if outcome.carried else outcome.statement
            if statement not in result.verified:
                result.verified.append(statement)
        elif isinstance(outcome, Skipped) and outcome.reason not in result.unchecked:
            result.unchecked.append(outcome.reason)
    return [dataclasses.replace(outcome, rule=rule.name) for outcome in outcomes if isinstance(outcome, Finding)]


def _demote_consequences(findings: list[Finding]) -> None:
    faults = [finding for finding in findings if finding.severity != "note"]
    for finding in faults:
        for cause in faults:
            related = cause.dataset == finding.dataset or None in (cause.dataset, finding.dataset)
            # Of two findings that each follow the other, one stays.
            is_root = cause.severity != "note" or cause.cause != finding.rule
            if cause is not finding and cause.rule in finding.follows and related and is_root:
                finding.severity, finding.cause = "note", cause.cause or cause.rule
                break


def check_runs(
    runs: Sequence[Run],
    rules: Sequence[Rule],
    required: Collection[str] = (),
    on_rule: Callable[[str], None] | None = None,
) -> Report:
    results = {rule.name: RuleResult(rule.name) for rule in rules}
    findings: list[Finding] = []
    doubts: list[str] = []
    for attempt, run in enumerate(runs, 1):
        own: list[Finding] = []
        for rule in rules:
            if on_rule:
                on_rule(rule.name)
            own += _run_rule(rule, run, results[rule.name])
        _demote_consequences(own)
        for finding in own:
            finding.attempt = attempt
        findings += own
        doubts += [f"attempt {attempt}: {doubt}" if len(runs) > 1 else doubt for doubt in run.doubts]
    failed = {finding.rule for finding in findings if finding.severity != "note" or finding.cause}
    for result in results.values():
        if result.rule in failed:
            result.status = "failed"
        elif result.verified and not result.broke:
            result.status = "passed"
        elif not result.unchecked:
            result.unchecked.append("the run has nothing that this rule applies to")
    findings.sort(key=lambda each: (_SEVERITIES.index(each.severity), each.attempt, each.rule != "crash"))
    report = Report(findings, list(results.values()), doubts, attempts=len(runs))
    add_rule_doubts(report, required)
    return report


def add_rule_doubts(report: Report, required: Collection[str]) -> None:
    for result in report.rules:
        if result.broke:
            report.doubts.append(f"{result.rule} failed to run")
        elif result.rule in required and result.status == "skipped":
            report.doubts.append(f"{result.rule} is required, and was skipped")
    if all(result.status == "skipped" for result in report.rules):
        report.doubts.append("no rule could run")

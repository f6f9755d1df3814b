"""Runs rules and comes to a verdict."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

from ranktrace_analyzer.checking.naming import add_origins
from ranktrace_analyzer.checking.seen import blind_spots, preflight_remarks, what_was_seen
from ranktrace_analyzer.derived.loaders.epochs import training_loaders, used_loaders
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.report import Checked, RuleResult
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rendering.text import render_report
from ranktrace_analyzer.rules.rule import Rule

_SEVERITIES = ("error", "warning", "note")


class Report(Checked):
    """The result of checking a trace. It prints as `ranktrace check` does."""

    def __repr__(self) -> str:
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
        return [*findings, *(outcome for outcome in _of_kind(Inapplicable, full) if outcome in bundled)]
    if _of_kind(Finding, bundled) or (_of_kind(Verified, bundled) and not _of_kind(Verified, full)):
        return [Skipped(NEEDS_VALUES)]
    return bundled


def outcomes_of(rule: Rule, run: Run) -> Iterable[Outcome]:
    if rule.name in run.carried:
        return run.carried[rule.name]
    if rule.tells_of_values and run.as_bundle is not None:
        return _shareable(list(rule.check(run)), list(rule.check(run.as_bundle)))
    return rule.check(run)


def _run_rule(rule: Rule, run: Run, result: RuleResult) -> list[Outcome]:
    outcomes: list[Outcome] = []
    try:
        outcomes.extend(outcomes_of(rule, run))
    except RanktraceError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a panic in polars is not an Exception
        result.broke = True
        outcomes.append(Skipped(f"the rule itself failed with {type(error).__name__}: {str(error)[:200]}"))
    return outcomes


def _admitted(run: Run, outcomes: list[Outcome]) -> tuple[list[Verified], list[Skipped]]:
    """What a rule verified and what it did not, once claims without evidence are refused."""
    faulty = {each.dataset for each in outcomes if isinstance(each, Finding) and each.severity != "note"}
    verified, skips = [], [each for each in outcomes if isinstance(each, Skipped)]
    names_loaders = len(used_loaders(run)) > 1
    for each in outcomes:
        if not isinstance(each, Verified) or (each.loader is not None and each.loader in faulty):
            continue
        if each.checked == 0:
            whose = f" in the {each.loader} loader" if each.loader else ""
            skips.append(Skipped(f"the rule found nothing to examine{whose}", each.loader))
            continue
        asides = [f"{each.loader} loader"] if each.loader and names_loaders else []
        if each.carried:
            asides.append("seen in the trace")
        statement = f"{each.statement} ({'; '.join(asides)})" if asides else each.statement
        verified.append(dataclasses.replace(each, statement=statement))
    return verified, skips


def _falls_short(rule: Rule, run: Run, verified: list[Verified], skips: list[Skipped]) -> bool:
    """Whether this attempt keeps the rule from passing. It adds a reason where the rule gave none."""
    needed = [] if rule.judges_evaluation else [loader.name for loader in training_loaders(run)]
    blind = {each.loader for each in skips if not isinstance(each, Inapplicable)}
    if None in blind or blind.intersection(needed or blind):
        return True
    covered, explained = {each.loader for each in verified}, {each.loader for each in skips}
    if not covered or None in covered:
        return False
    lacking = [name for name in needed if name not in covered]
    skips += [Skipped(f"the rule says nothing of the {name} loader", name) for name in lacking if name not in explained]
    return bool(lacking)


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
    """A rule has passed if it verified something, and did so for every training loader that it could be about."""
    results = {rule.name: RuleResult(rule.name) for rule in rules}
    report = Report([], list(results.values()), [], attempts=len(runs))
    short = set()
    for attempt, run in enumerate(runs, 1):
        findings: list[Finding] = []
        for rule in rules:
            if on_rule:
                on_rule(rule.name)
            result = results[rule.name]
            outcomes = _run_rule(rule, run, result)
            own = (each for each in outcomes if isinstance(each, Finding))
            findings += [dataclasses.replace(each, rule=rule.name, attempt=attempt) for each in own]
            verified, skips = _admitted(run, outcomes)
            has_fault = any(each.severity != "note" for each in findings if each.rule == rule.name)
            if not has_fault and _falls_short(rule, run, verified, skips):
                short.add(rule.name)
            result.coverage = list(dict.fromkeys(result.coverage + verified))
            result.skips = list(dict.fromkeys(result.skips + skips))
        _demote_consequences(findings)
        for finding in findings:
            add_origins(run, finding)
        report.findings += findings
        doubts = [*run.doubts, *blind_spots(run)]
        report.doubts += [f"attempt {attempt}: {doubt}" if len(runs) > 1 else doubt for doubt in doubts]
    failed = {finding.rule for finding in report.findings if finding.severity != "note" or finding.cause}
    for result in report.rules:
        if result.rule in failed:
            result.status = "failed"
        elif result.coverage and result.rule not in short:
            result.status = "passed"
        elif not result.skips:
            result.skips.append(Inapplicable("the run has nothing that this rule applies to"))
    report.findings.sort(key=lambda each: (_SEVERITIES.index(each.severity), each.attempt, each.rule != "crash"))
    report.seen = what_was_seen(runs)
    report.remarks += preflight_remarks(runs[-1])
    add_rule_doubts(report, required)
    return report


def add_rule_doubts(report: Report, required: Collection[str]) -> None:
    for result in report.rules:
        if result.broke:
            report.doubts.append(f"{result.rule} failed to run")
        elif result.rule in required and result.status == "skipped":
            report.doubts.append(f"{result.rule} is required, and was skipped: {'; '.join(result.unchecked[:2])}")
    if all(result.status == "skipped" for result in report.rules):
        report.doubts.append("no rule could run")

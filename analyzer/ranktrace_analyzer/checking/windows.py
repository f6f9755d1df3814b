"""What a report must say, and must not, when only some steps were read."""

from collections.abc import Sequence

from ranktrace_analyzer.findings.outcomes import Outcome, Skipped
from ranktrace_analyzer.findings.report import Checked
from ranktrace_analyzer.findings.wording import agree
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window_steps import OPEN, name_steps


def name_window(report: Checked, steps: range, runs: Sequence[Run]) -> None:
    """A finding may be quoted alone, and its counts and its "first" are of the steps that were read."""
    report.steps = name_steps(steps)
    for finding in report.findings:
        window = runs[finding.attempt - 1].window if finding.attempt <= len(runs) else None
        if window and window != range(OPEN):
            finding.notes = [*finding.notes, f"only {name_steps(window)} {agree(len(window), 'was', 'were')} read"]


def not_carried(carried: dict[str, list[Outcome]]) -> dict[str, list[Outcome]]:
    """What a bundle carries is of all its steps."""
    reason = "this bundle carries what was found in the whole run, and holds too little to check a part"
    return {rule: [Skipped(reason, remedy="leave out --steps")] for rule in carried}

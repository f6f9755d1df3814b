"""What a rule is."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.reading.run import Run


@dataclass(frozen=True)
class Rule:
    name: str
    about: str  # Markdown: one line, then sections
    check: Callable[[Run], Iterable[Outcome]]
    tells_of_values: bool = False
    judges_evaluation: bool = False

    @property
    def summary(self) -> str:
        return self.about.partition("\n")[0]


def rule(check: Callable[[Run], Iterable[Outcome]]) -> Rule:
    """Make a rule of a function that takes a `Run` and yields `Finding`, `Verified` and `Skipped`."""
    return Rule(check.__name__.replace("_", "-"), inspect.getdoc(check) or "", check)


def tells_of_values(marked: Rule) -> Rule:
    """Mark a rule whose words on a healthy run depend on the data, such as on which samples are equal.

    What is shared holds its faults, and otherwise only what it says of the bundle.
    """
    return dataclasses.replace(marked, tells_of_values=True)


def judges_evaluation(marked: Rule) -> Rule:
    """Mark a rule that speaks of evaluation loaders. It passes only if it is skipped for none of them."""
    return dataclasses.replace(marked, judges_evaluation=True)

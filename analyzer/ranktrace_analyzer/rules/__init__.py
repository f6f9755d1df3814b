"""The rules, one file each. A function under `@rule` in a file here is found, run and documented."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.reading.run import Run


@dataclass(frozen=True)
class Rule:
    name: str
    about: str  # Markdown: one line, then sections
    check: Callable[[Run], Iterable[Outcome]]
    tells_of_values: bool = False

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


@functools.cache
def built_in_rules() -> dict[str, Rule]:
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    found = {value.name: value for module in modules for value in vars(module).values() if isinstance(value, Rule)}
    return dict(sorted(found.items()))


def find_rule(name: str, rules: dict[str, Rule]) -> Rule:
    if name not in rules:
        import difflib

        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, rules, 1))
        raise RanktraceError(f"there is no rule named {name}.{guess} `ranktrace explain` lists them")
    return rules[name]

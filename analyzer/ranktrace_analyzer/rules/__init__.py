"""The rules, one file each. A function under `@rule` in a file of these folders is found, run and documented."""

import functools
import importlib
import pkgutil

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.rules.rule import Rule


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

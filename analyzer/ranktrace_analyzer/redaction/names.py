"""The names that may be shared. Any other may be a person's, and gets a number."""

import re
from collections import defaultdict
from typing import Any

from ranktrace.format.events import PassBegan, Structure
from ranktrace_analyzer.derived.loaders.batch_keys import (
    is_data,
    is_usual_name,
    is_usual_word,
    paths_of,
    recurring_keys,
    steps_to,
)
from ranktrace_analyzer.findings.roles import role_named
from ranktrace_analyzer.reading.run import Run, derived

_ID_WORD = re.compile(r"\w?u?u?ids?|\w*names?", re.IGNORECASE)
_NO_ROLE, _TO_BE_GENERATED = "?", "..."
_MOST_ARGUMENTS = 16


class Numbering:
    """Gives each distinct value of some kind a number: 1 for the first, and so on."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[Any, int]] = defaultdict(dict)

    def __call__(self, kind: str, value: Any) -> int:
        numbers = self._numbers[kind]
        return numbers.setdefault(value, len(numbers) + 1)


@derived
def field_names(run: Run) -> set[str]:
    """The unusual keys that are seen to be fields, and that the job's own code spells out."""
    return recurring_keys(run) & {key for event in run.all(Structure) for key in event.in_code}


@derived
def _argument_places(run: Run) -> set[str]:
    """With no loader, a batch is a dict of a model's arguments, and their places are keys."""
    has_no_loader = any(event.source == "model" for event in run.all(PassBegan))
    return set(map(str, range(_MOST_ARGUMENTS))) if has_no_loader else set()


def public_paths(run: Run, structure: Structure, number: Numbering) -> dict[str, str]:
    """For each path of a batch. A key that is data is known only by its place among such keys of its container."""
    entries, found = Numbering(), {}
    for path in paths_of(structure):
        keys = []
        for step in steps_to(structure, path):
            is_argument = not step.container and step.key in _argument_places(run)
            if step.is_code or is_argument or is_usual_name(step.key) or step.key in field_names(run):
                keys.append(step.key)
            elif is_data(run, step):
                keys.append(f"entry{entries(step.container, step.key)}")
            else:
                keys.append(f"field{number('field', step.key)}")
        found[path] = ".".join(keys)
    return found


def public_column_name(run: Run, name: str, number: Numbering) -> str:
    """A result's columns are named by the keys of a dict, or by places in a tuple."""

    def public(found: re.Match[str]) -> str:
        word = found[0]
        if is_usual_word(word) or word in _field_words(run) or (word.isdecimal() and int(word) < _MOST_ARGUMENTS):
            return word
        return f"field{number('field', word)}" + ("_id" if _ID_WORD.fullmatch(word) else "")

    return re.sub(r"[^\W_]+", public, name)


@derived
def _field_words(run: Run) -> set[str]:
    return {word for name in field_names(run) for word in name.split("_")}


def public_collection_name(name: str, number: Numbering) -> str:
    return name if is_usual_name(name) else f"records {number('records', name)}"


def public_role(name: str) -> str:
    return name if role_named(name) or name == _TO_BE_GENERATED else _NO_ROLE


def public_roles(names: str) -> str:
    return ",".join(map(public_role, names.split(",")))

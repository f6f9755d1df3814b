"""What templates/timeline.html and step.html need of a timeline. chart.js draws its lanes."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from ranktrace_analyzer.findings.evidence import HIDDEN, Strip, Token
from ranktrace_analyzer.findings.timeline import Timeline

_MOST_PHRASES = 96


class Phrase(NamedTuple):
    """Neighbouring tokens that look alike."""

    text: str | None  # None where they are blanked or left out
    tokens: int
    trained: bool


class Turn(NamedTuple):
    role: str
    phrases: list[Phrase]


def _look(token: Token) -> tuple[str, bool, bool]:
    return token.role, token.trained, token.text == HIDDEN


def turns(strip: Strip) -> tuple[list[Turn], int]:
    """The first turns of a row, and how many tokens come after them."""
    phrases = []
    for (role, trained, is_hidden), group in itertools.groupby(strip.tokens, _look):
        tokens = list(group)
        text = None if is_hidden else "".join(token.text for token in tokens)
        phrases.append((role, Phrase(text, sum(token.repeat for token in tokens), trained)))
    by_role = itertools.groupby(phrases[:_MOST_PHRASES], lambda each: each[0])
    found = [Turn(role, [phrase for _, phrase in own]) for role, own in by_role]
    return found, sum(phrase.tokens for _, phrase in phrases[_MOST_PHRASES:])


def numbers(timeline: Timeline) -> dict[str, Any]:
    """For the page's script, without the waits. None of it is recorded text."""
    return {
        "width": timeline.width,
        "columns": timeline.columns,
        "starts": list(map(dataclasses.asdict, timeline.starts)),
        "lanes": list(map(vars, timeline.lanes)),
    }


def wait_numbers(timeline: Timeline) -> list[dict[str, Any]]:
    return [vars(timeline.waits)] if timeline.waits else []

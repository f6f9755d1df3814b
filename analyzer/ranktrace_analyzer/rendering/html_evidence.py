"""The geometry of each kind of evidence. templates/evidence.html draws it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranktrace_analyzer.findings.evidence import Coverage, Order, Strip, Token
from ranktrace_analyzer.findings.roles import ROLE_NAMES, role_named

MOST_TOKENS, MOST_COLUMNS, MOST_ROWS = 600, 96, 32
_ORDER_COLUMNS = 24


def role_class(name: str) -> str:
    """The CSS class of a role. Never the recorded name itself."""
    name = str(name).removesuffix("?")
    return (name if name in ROLE_NAMES else ROLE_NAMES[role_named(name)]) or "plain"


class Stretch(NamedTuple):
    start: int
    size: int
    role: str
    trained: bool
    marked: bool


def stretches(strip: Strip) -> list[Stretch]:
    """The whole row to scale: one entry for each run of tokens that look alike."""
    found, start = [], 0
    for look, tokens in itertools.groupby(strip.tokens, lambda token: (token.role, token.trained, token.marked)):
        found.append(Stretch(start, sum(token.repeat for token in tokens), *look))
        start += found[-1].size
    return found


def turns(strip: Strip) -> list[tuple[str, list[Token]]]:
    """The tokens around the first marked one, by role."""
    first_marked = next((at for at, token in enumerate(strip.tokens) if token.marked), 0)
    start = max(0, min(first_marked - MOST_TOKENS // 2, len(strip.tokens) - MOST_TOKENS))
    before, after = strip.tokens[:start], strip.tokens[start + MOST_TOKENS :]
    shown = [*_folded(before), *strip.tokens[start : start + MOST_TOKENS], *_folded(after)]
    return [(role, list(tokens)) for role, tokens in itertools.groupby(shown, lambda token: token.role)]


def _folded(tokens: list[Token]) -> list[Token]:
    size, trained = sum(token.repeat for token in tokens), any(token.trained for token in tokens)
    return [Token("\N{HORIZONTAL ELLIPSIS}", trained=trained, repeat=size)] if tokens else []


@dataclass
class OrderColumn:
    row: int
    expected: int | None
    actual: int | None
    source: int | None  # the column in which `actual` was expected
    state: str  # `right`, `moved`, `repeated` or `marked`


def order_columns(order: Order) -> list[OrderColumn]:
    start = max(0, min(order.marked, default=0) - _ORDER_COLUMNS // 2)
    expected, actual = (samples[start : start + _ORDER_COLUMNS] for samples in (order.expected, order.actual))
    columns = []
    for at, (wanted, held) in enumerate(itertools.zip_longest(expected, actual)):
        is_known = held is not None and held >= 0
        states = {
            "marked": start + at in order.marked,
            "right": held == wanted or not is_known,
            "repeated": held in order.actual[: start + at],
            "moved": True,
        }
        source = at if held == wanted else expected.index(held) if held in expected else None
        state = next(name for name, holds in states.items() if holds)
        columns.append(OrderColumn(order.first_row + start + at, wanted, held, source if is_known else None, state))
    return columns


def coverage_bars(coverage: Coverage) -> Iterator[tuple[int, float, float, str]]:
    """The bin, top, height and kind of each bar, in a box of height 100. A single bad sample in a bin stays visible."""
    for at, counts in enumerate(list(zip(coverage.never, coverage.more, coverage.once))[:MOST_COLUMNS]):
        heights = [max(count / sum(counts), 0.08) if count else 0 for count in counts]
        top = 0.0
        for kind, height in zip(("never", "more", "once"), heights):
            if height:
                yield at, round(top, 1), round(100 * height / sum(heights), 1), kind
                top += 100 * height / sum(heights)

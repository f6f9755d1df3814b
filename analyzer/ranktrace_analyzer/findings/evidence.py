"""The witness of a finding, as data. Each renderer draws these in its own way."""

from dataclasses import dataclass, field
from typing import NamedTuple

HIDDEN = "\N{HORIZONTAL ELLIPSIS}"  # the text of tokens that are blanked or left out


@dataclass
class Table:
    """A few labelled rows. `marked` holds the columns at fault, counted from 0 after the label."""

    rows: dict[str, list[str]]
    marked: list[int] = field(default_factory=list)
    caption: str = ""


@dataclass
class Lines:
    """Lines to show as they are, such as a traceback."""

    lines: list[str]


class Token(NamedTuple):
    text: str
    role: str = ""
    trained: bool = False
    marked: bool = False
    repeat: int = 1  # a run of tokens that is shown as one


@dataclass
class Strip:
    """Part of a row of tokens. `caption` says what is wrong with the marked ones."""

    title: str
    tokens: list[Token]
    caption: str = ""


@dataclass
class Order:
    """The sample that each row should hold, and the one that it holds (-1: unknown), from `first_row` on."""

    expected: list[int]
    actual: list[int]
    first_row: int = 0
    label: str = "saved"
    marked: list[int] = field(default_factory=list)  # counted from `first_row`
    caption: str = ""


@dataclass
class Coverage:
    """A dataset cut into equal bins, with how many samples of each were read never, once and more often."""

    title: str
    never: list[int]
    once: list[int]
    more: list[int]


Evidence = Table | Lines | Strip | Order | Coverage

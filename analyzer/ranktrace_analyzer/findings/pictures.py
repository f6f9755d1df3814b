"""A run at a glance, as data for a page to draw."""

from dataclasses import dataclass
from typing import NamedTuple

from ranktrace_analyzer.findings.evidence import Coverage

SHADES = 6


@dataclass
class Heat:
    """A grid that is small enough to draw. A cell is its row, column, shade and tooltip; shade 0 is an alarm."""

    title: str
    rows: list[str]
    columns: list[str]
    cells: list[tuple[int, int, int, str]]
    least: float
    most: float
    alarm: str = "none"  # what shade 0 stands for
    axis: str = "step"


def shade(value: float, most: float) -> int:
    return 0 if value <= 0 else max(1, min(SHADES, round(SHADES * value / most)))


@dataclass(frozen=True)
class TokenSummary:
    """Counts over all of a loader's epochs."""

    convention: str
    rows: int
    segments: int
    tokens: int  # real ones
    padding: int
    trained: int | None  # None where the batches have no labels
    # For each role, its tokens and how many are trained. Headers and the like are under `template`.
    roles: dict[str, tuple[int, int]]
    longest: int
    rows_at_cap: int | None  # those that were cut at that length; None if the rows cannot show it
    pack_fill: float | None  # the share of positions that are real, where rows are packs


@dataclass
class Lengths:
    """How many rows have each length, in equal bins up to the longest."""

    noun: str
    bins: list[tuple[int, int, int]]  # shortest, longest and count


class Stage(NamedTuple):
    """One line of the funnel from file to trained tokens."""

    label: str
    words: str
    amount: int | None = None
    whole: int | None = None  # what `amount` is drawn against
    is_lost: bool = False


class SourceShare(NamedTuple):
    """Each is a share of 1."""

    name: str
    deliveries: float
    tokens: float | None
    stated: float | None


@dataclass
class Pictures:
    name: str
    trains: bool
    about: list[str]
    heat: Heat | None
    coverage: Coverage | None
    tokens: TokenSummary | None
    lengths: Lengths | None
    funnel: list[Stage]
    sources: list[SourceShare]


@dataclass
class Overview:
    facts: dict[str, str]
    versions: list[str]
    pictures: list[Pictures]
    more_loaders: int  # that have none
    is_excerpt: bool
    with_losses: bool

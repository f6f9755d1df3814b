"""What a rule says: a finding, something that it verified, or something that it could not check."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ranktrace_analyzer.findings.evidence import Evidence

MOST_SAMPLES = 1000

# Why a rule is skipped on a default bundle. Had it found a fault in the trace, the bundle would carry that.
NEEDS_VALUES = "needs values that a default bundle or report leaves out; it found no error or warning in the trace"

Severity = Literal["error", "warning", "note"]


def _ascending(numbers: Iterable[int]) -> tuple[list[int], int]:
    """The first distinct numbers that are not negative, and how many there are in all."""
    if hasattr(numbers, "__array__"):
        ordered = np.sort(np.asarray(numbers))
        ordered = ordered[(ordered >= 0) & (np.diff(ordered, prepend=-1) != 0)]
        return ordered[:MOST_SAMPLES].astype(int).tolist(), len(ordered)
    distinct = {int(number) for number in numbers if number >= 0}
    return heapq.nsmallest(MOST_SAMPLES, distinct), len(distinct)


@dataclass
class Finding:
    """One cause. Give `samples` as any root indices, in a list, an array or a Series; they are sorted and capped."""

    message: str
    severity: Severity = "error"
    ranks: list[int] = field(default_factory=list)
    dataset: str | None = None
    samples: Any = field(default_factory=list)  # a list of ints, once it is made
    count: int = -1  # how many samples are at fault; by default, those given
    where: str = ""  # the line that made the loader or the gather, and the rank and step of the witness
    evidence: list[Evidence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    help: str = ""
    # If one of these rules has a finding on the same dataset, this one is its consequence and becomes a note.
    follows: tuple[str, ...] = ()
    kind: str = ""  # tells apart the faults that one rule finds
    root: Any = None  # the dataset that `samples` index, if it is none of a loader's
    # Set by the checker.
    origins: list[dict[str, Any]] = field(default_factory=list)  # the `file`, `unit` and `number` of the user's rows
    rule: str = ""
    attempt: int = 1
    cause: str | None = None
    carried: bool = False  # found in the full run, and copied into a bundle that cannot show it again

    def __post_init__(self) -> None:
        self.samples, total = _ascending(self.samples)
        self.count = total if self.count < 0 else int(self.count)
        self.ranks = sorted({int(rank) for rank in self.ranks})


@dataclass(frozen=True)
class Verified:
    """A fact that holds of `checked` items out of `of`. With no `loader`, it speaks for the whole run."""

    statement: str
    loader: str | None = None
    checked: int | None = None
    of: int | None = None
    basis: Literal["observed", "sampled"] = "observed"  # `sampled`: the items were a choice from those there to see
    is_headline: bool = False  # the short report prints it too
    carried: bool = False  # as a finding may be


@dataclass(frozen=True)
class Skipped:
    """The fault may be there, and the trace cannot show it. `remedy` is the one thing to do about that."""

    reason: str
    loader: str | None = None
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}" if self.remedy else self.reason


class Inapplicable(Skipped):
    """The run, or this loader, has nothing that the rule is about."""


Outcome = Finding | Verified | Skipped

"""What comparing two runs says."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ranktrace_analyzer.findings.evidence import Evidence
from ranktrace_analyzer.findings.outcomes import MOST_SAMPLES

Aspect = Literal[
    "structure",
    "steps",
    "order",
    "samples",
    "repeats",
    "tokens",
    "masks",
    "content",
    "loaders",
    "ending",
    "result-samples",
    "result-repeats",
    "result-order",
    "result-values",
]
Verdict = Literal["equal", "different", "inconclusive"]


@dataclass
class Difference:
    """One way in which the runs differ, with the first place that shows it."""

    aspect: Aspect
    message: str
    dataset: str | None = None
    step: int | None = None  # the optimizer step; for an evaluation, the last one before it
    where: str = ""
    samples: list[int] = field(default_factory=list)  # root indices, ascending, at most 1,000
    count: int = 0  # how many samples in all
    evidence: list[Evidence] = field(default_factory=list)
    side: str = ""  # the run that holds more, for a difference that has a direction
    notes: list[str] = field(default_factory=list)

    def about(self, samples: np.ndarray) -> Difference:
        """Names distinct samples. A negative one has no index, and is only counted."""
        self.samples, self.count = np.sort(samples[samples >= 0])[:MOST_SAMPLES].tolist(), len(samples)
        return self


@dataclass
class Setting:
    """A setting that differs; None where a run has none."""

    name: str
    a: Any
    b: Any


@dataclass
class Parting:
    """Where two loss curves part."""

    step: int
    data_step: int | None  # where the training data part, if they part in a step
    message: str


@dataclass(repr=False)
class Compared:
    """Settings explain differences, and losses show their effect. Runs that got the same data are equal."""

    differences: list[Difference] = field(default_factory=list)  # the earliest first
    settings: list[Setting] = field(default_factory=list)
    same: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why the runs cannot be called equal
    losses: Parting | None = None

    @property
    def first_step(self) -> int | None:
        """The first optimizer step at which the runs part, if they part in one."""
        return min((each.step for each in self.differences if each.step is not None), default=None)

    @property
    def verdict(self) -> Verdict:
        return "different" if self.differences else "inconclusive" if self.doubts else "equal"

    @property
    def exit_code(self) -> int:
        return {"equal": 0, "different": 1, "inconclusive": 3}[self.verdict]

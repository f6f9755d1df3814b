"""A run by step, across its restarts, as data for a page to draw. Its size does not grow with the run's."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace_analyzer.findings.evidence import Strip


class EpochSpan(NamedTuple):
    label: str
    first: int
    last: int


@dataclass
class Start:
    """One start of the job. They lie end to end, so a step that was done again has a place in each."""

    first: int
    last: int
    attempt: int | None = None  # as `show --attempt` counts; None for an earlier run that this one resumed
    column: int = 0  # that holds its first step
    given_up_from: int | None = None  # a later start went back to the checkpoint before this step
    epochs: list[EpochSpan] = field(default_factory=list)
    checkpoints: list[int] = field(default_factory=list)  # the step after each; one to a column


class Peak(NamedTuple):
    value: float
    rank: int
    step: int


@dataclass
class Lane:
    """One measure. Each list has an entry for each column, which is None where there is no finite value."""

    title: str
    means: list[float | None]
    peaks: list[Peak | None]
    rows: list[list[float | None]]  # the means of each group of ranks
    not_finite: list[int]  # the columns that hold a NaN or an infinity


@dataclass
class Mark:
    """A finding, or a spike of the loss."""

    start: int  # among the timeline's, from 0
    step: int
    place: str  # `step 88`, `epoch 2` or `end`
    name: str
    severity: str
    finding: int | None = None  # its number on the page


@dataclass
class Passage:
    """One row of a sample's tokens."""

    strip: Strip
    tokens: int
    trained: int | None  # None where it has no labels


@dataclass
class Sample:
    name: str
    rank: int
    batch: int
    share: float | None
    loss: float | None
    rules: list[str]  # whose findings name it
    origin: str = ""
    passages: list[Passage] = field(default_factory=list)


@dataclass
class StepDetail:
    start: int
    step: int
    loader: str
    batches: int
    total: int  # samples, of which the first are kept
    samples: list[Sample]
    order_is_assumed: bool = False


@dataclass
class Timeline:
    starts: list[Start]
    earlier_starts: int  # that are left out
    width: int  # steps to a column
    columns: int
    rows: list[str]  # the names of the groups of ranks
    lanes: list[Lane]
    waits: Lane | None  # apart, as the one thing in a default page that differs between two runs of a job
    marks: list[Mark]
    details: list[StepDetail]  # the most wanted first

"""The table of scenarios and the decorator that fills it. Import it through `scenarios`, which loads every topic."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch


@dataclass(frozen=True)
class Scenario:
    """A tiny training job, run by calling it, and the truth about its data."""

    name: str
    job: Callable[[], None]
    finds: list[str]  # exactly the rules that give an error or a warning; empty for a healthy job
    allows: frozenset[str]  # also true, so they may be reported
    samples: list[int] | None  # the dataset indices that the first of `finds` names, where they are certain
    passes: frozenset[str]  # rules that must have run and passed
    skips: frozenset[str]  # rules that must have been skipped
    raises: type[BaseException] | None

    def __call__(self) -> None:
        random.seed(0)
        torch.manual_seed(0)
        self.job()


SCENARIOS: dict[str, Scenario] = {}


def scenario(
    *,
    finds: str = "",
    allows: str = "",
    samples: Iterable[int] | None = None,
    passes: str = "",
    skips: str = "",
    raises: type[BaseException] | None = None,
    each: Iterable[str] = (),
):
    """Register a job under its name. Rule names are split by spaces; `each` makes one scenario for each argument."""
    truth = {
        "finds": finds.split(),
        "allows": frozenset(allows.split()),
        "samples": None if samples is None else sorted(samples),
        "passes": frozenset(passes.split()),
        "skips": frozenset(skips.split()),
        "raises": raises,
    }

    def register(job):
        jobs = {f"{job.__name__}_{value}": partial(job, value) for value in each} or {job.__name__: job}
        for name, run in jobs.items():
            assert name not in SCENARIOS, f"two scenarios are named {name}"
            SCENARIOS[name] = Scenario(name, run, **truth)
        return job

    return register

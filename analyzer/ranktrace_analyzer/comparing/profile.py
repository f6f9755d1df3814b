"""All that is compared of one run."""

from dataclasses import dataclass, field

import polars as pl

from ranktrace.format.events import Preflight
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.comparing.feed import Feed
from ranktrace_analyzer.comparing.finals import Final, finals_of
from ranktrace_analyzer.comparing.resuming import begins_restored
from ranktrace_analyzer.comparing.settings import Facts, settings_of, structure_of
from ranktrace_analyzer.derived.loaders.epochs import loaders
from ranktrace_analyzer.derived.ranks.failures import fatal_failures
from ranktrace_analyzer.reading.run import Run


@dataclass(eq=False)
class Profile:
    run: Run
    settings: Facts
    structures: dict[str, Facts | None]
    failure: tuple[str, int | None] | None  # its type, and its step
    finals: list[Final]
    is_restored: bool
    feeds: dict[str, Feed] = field(default_factory=dict)
    shifted: int = 0  # steps that were added to its own numbers

    @property
    def stopped(self) -> bool:
        has_end = all(process.ended for process in self.run.processes.values())
        return bool(self.failure or self.run.all(Preflight)) or not has_end

    @property
    def first_step(self) -> int | None:
        steps = (
            feed.batches.filter(pl.col("step") != NO_STEP)["step"].to_numpy()
            for feed in self.feeds.values()
            if feed.trains
        )
        return min((int(own.min()) for own in steps if len(own)), default=None)

    def shift(self, steps: int) -> None:
        self.shifted += steps
        for feed in self.feeds.values():
            feed.batches = feed.batches.with_columns(pl.col("step") + steps)
        if self.failure and self.failure[1] is not None:
            self.failure = self.failure[0], self.failure[1] + steps


def profile_of(run: Run, by_digest: bool) -> Profile:
    """Without its feeds. Tracing results takes the most memory, so that is done for both runs first."""
    structures = {loader.name: structure_of(run, loader) for loader in loaders(run)}
    failure = next(((each.event.type, each.event.step) for each in fatal_failures(run)), None)
    finals = [] if run.gaps else finals_of(run)
    profile = Profile(run, settings_of(run, by_digest), structures, failure, finals, begins_restored(run))
    if profile.finals:
        run.forget()
    return profile

"""One attempt of a job, with all its ranks: what a rule is given."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polars as pl

from ranktrace.format.events import EVENTS, Event, Gap
from ranktrace_analyzer.findings.outcomes import Outcome
from ranktrace_analyzer.findings.wording import name_ranks
from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.workers import Workers
from ranktrace_analyzer.reading.attempts import Attempt
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.gaps import describe_gaps
from ranktrace_analyzer.reading.processes import Process
from ranktrace_analyzer.reading.tables import Tables
from ranktrace_analyzer.reading.tables import derived as derived


class Run(Tables):
    def __init__(
        self,
        attempt: Attempt,
        statuses: Mapping[str, int | None],
        layout: Mapping[str, int] | None,
        workers: Workers | None = None,
    ) -> None:
        """With no `workers`, all is done in the caller's thread, as views that read another run need."""
        super().__init__(attempt.ranks)
        self.workers = workers or Workers()
        self.world = attempt.world
        self.helpers = attempt.helpers
        self.started = attempt.started
        self.info = self.processes[self.ranks[0]].info
        self.window = self.processes[self.ranks[0]].window  # the steps that were read, if not all
        self.stated_layout = dict(layout or self.info.layout)
        # The exit status of each launch that ran these ranks; None while it runs, or if it was killed itself.
        self.statuses = {launch: statuses[launch] for launch in attempt.launches if launch in statuses}
        self.is_last = True  # no later attempt shares its launch
        self.is_excerpt = False  # from a bundle that was cut to size
        self.earlier: list[Run] = []  # runs that this one may have resumed
        self.named_earlier = False  # the user said that it did
        self.is_redacted = self.info.redacted  # it holds no text, and no number of the job's data
        self.has_values = not self.is_redacted  # its digests show which samples, rows and values are equal
        self.digest_key = self.info.keyed  # a bundle of format 1 renamed them
        self.carried: dict[str, list[Outcome]] = {}  # by rule: what it said of the trace, and cannot say of this
        self.as_bundle: Run | None = None  # set where the outcomes are to be shared

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        """Every rank's events of one kind, each with its `rank` and `time`."""
        if kind not in self._cache:
            processes = self.processes.items()
            self._cache[kind] = [changed(event, rank=rank) for rank, own in processes for event in own.all(kind)]
        return self._cache[kind]

    def events(self, kind: str) -> list[dict[str, Any]]:
        """The same as dicts, by the kind's name."""
        events = self.all(EVENTS[kind]) if kind in EVENTS else []
        return [json.loads(json.dumps(event, default=vars)) for event in events]

    def with_processes(self, ranks: dict[int, Process]) -> Run:
        return Run(Attempt(self.world, ranks, self.helpers), self.statuses, self.stated_layout, self.workers)

    def summarise[Summary](self, function: Callable[[Tables], Summary], *tables: str) -> list[Summary]:
        """`function` of each share of the ranks, in their order. `tables` are those that it reads."""
        if self.workers.are_local and self._is_small(tables):
            return [function(self)]
        shares: list[dict[int, Process]] = [{}]
        size = 0
        for rank, process in self.processes.items():
            own = sum(process.table_sizes.get(table, 0) for table in tables)
            if shares[-1] and size + own > sizes.SHARE_BYTES:
                shares.append({})
                size = 0
            shares[-1][rank] = process
            size += own

        def summarise_share(share: Tables) -> Summary:
            summary = function(share)
            share.forget()
            return summary

        return self.workers.map(summarise_share, list(map(Tables, shares)))

    def collect(self, function: Callable[[pl.DataFrame], pl.DataFrame], table: str, *columns: str) -> pl.DataFrame:
        """`function(self.table(table, *columns))`, for one that treats each rank apart and gives few rows."""
        return pl.concat(self.summarise(lambda share: function(share.table(table, *columns)), table))

    def with_rank(self, rank: int, *tables: str) -> Tables:
        """For looking up a few rows of one rank. It may hold other ranks too."""
        if self._is_small(tables):
            return self
        if rank not in getattr(self._cache.get("latest rank"), "ranks", ()):
            self._cache["latest rank"] = Tables({rank: self.processes[rank]})
        return self._cache["latest rank"]

    def _is_small(self, tables: Sequence[str]) -> bool:
        if (key := ("size", *tables)) not in self._cache:
            self._cache[key] = self.size_of(tables)
        return self._cache[key] <= sizes.SHARE_BYTES

    @property
    def has_losses(self) -> bool:
        return any(process.table_sizes.get("losses") for process in self.processes.values())

    @property
    def has_lost_steps(self) -> bool:
        """Whether rows are missing from the middle of a pass, so that counting along it misleads."""
        return any(gap.first_step is not None for gap in self.all(Gap))

    def shares_digests(self, other: Run) -> bool:
        """Whether equal samples have equal digests in both."""
        is_alike = (self.digest_key, self.info.contents) == (other.digest_key, other.info.contents)
        return self.has_values and other.has_values and is_alike

    @functools.cached_property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.world) if rank not in self.processes]

    @functools.cached_property
    def gaps(self) -> list[str]:
        """What is unknown of the middle of the run. With any, the absence of a fact proves nothing."""
        return self.unrecorded or (["only some of its steps were read"] if self.window is not None else [])

    @functools.cached_property
    def unrecorded(self) -> list[str]:
        if self.is_excerpt:
            return ["the bundle was cut to size"]
        hooks = sorted({hook for process in self.processes.values() for hook in process.info.missing_hooks})
        found = [f"these hooks could not be installed: {', '.join(hooks)}"] if hooks else []
        if events := self.all(Gap):
            found.append(describe_gaps(events))
        return found

    @functools.cached_property
    def doubts(self) -> list[str]:
        """Why finding nothing in this run would not make it clean."""
        found = [f"the trace lacks {name_ranks(self.missing_ranks)} of {self.world}"] if self.missing_ranks else []
        if cut := [rank for rank, process in self.processes.items() if process.cut]:
            found.append(f"files of {name_ranks(cut)} are cut short")
        if open_ranks := [rank for rank, process in self.processes.items() if not process.ended and not process.cut]:
            found.append(f"the trace of {name_ranks(open_ranks)} has no end: still running, killed, or cut short")
        if self.window is None and not self.size_of(["batches"]):
            found.append("no batch was recorded")
        return found + self.unrecorded

"""A trace folder or a bundle, opened."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from ranktrace.format.events import PassBegan, ProcessInfo
from ranktrace.format.tables import FORMAT_VERSION, TABLES
from ranktrace.settings import FIELD_ROLES
from ranktrace_analyzer.checking.carried import (
    MANIFEST,
    carried_outcomes,
    carried_report,
    stated_window,
    without_quotations,
)
from ranktrace_analyzer.checking.checker import Report, check_runs
from ranktrace_analyzer.checking.windows import name_window, not_carried
from ranktrace_analyzer.errors import EmptyTraceError, NoRecordingError, NoStepsError, RanktraceError
from ranktrace_analyzer.interpreting.numbering import renumbered
from ranktrace_analyzer.interpreting.options import Options, idle_options, interpreted
from ranktrace_analyzer.interpreting.tokenizer_files import read_tokenizer
from ranktrace_analyzer.interpreting.windows import runs_within, steps_before
from ranktrace_analyzer.parallel.cluster import workers_for
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.attempts import Attempt, find_recordings
from ranktrace_analyzer.reading.migrations import check_format
from ranktrace_analyzer.reading.processes import Process, StoredProcess, parse_json
from ranktrace_analyzer.reading.resting import with_end
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.sources import Source
from ranktrace_analyzer.reading.window import can_see, marked
from ranktrace_analyzer.reading.window_steps import OPEN, name_steps, parse_steps
from ranktrace_analyzer.rules import built_in_rules, find_rule
from ranktrace_analyzer.rules.rule import Rule


def _read_json(source: Source, name: str) -> dict[str, Any]:
    with source.open(name) as file:
        return parse_json(file.read(limits.LARGEST_JSON + 1), name)


def _extent(runs: list[Run], offsets: list[int]) -> str:
    firsts, lasts = [], []
    for run, offset in zip(runs, offsets):
        firsts += [each.step + offset for each in run.all(PassBegan)]
        lasts += [last + offset for each in run.processes.values() if (last := each.last_step) is not None]
    return f": it goes from step {min(firsts)} to step {max(lasts)}" if firsts and lasts else ""


class Trace:
    """The attempts of one recording. `run` picks among the recordings in a folder, from 1; the default is the latest.

    `layout` states the parallel layout, as in `{"dp": 4, "tp": 2}`. `after` is the trace that this run resumed.
    `fields`, `roles` and `tokenizer` are `--field`, `--role` and `--tokenizer`. `steps` reads only some steps: a
    `range`, or `--steps` as in `"100:200"`, which holds both ends. `scheduler` is the address of a Dask scheduler.
    """

    _earlier_source: Source | None = None  # of the same folder, whose events need not be read again

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        run: int | None = None,
        layout: Mapping[str, int] | None = None,
        after: str | os.PathLike[str] | None = None,
        fields: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        steps: range | str | None = None,
        scheduler: str | None = None,
    ) -> None:
        self.steps = None if steps is None else parse_steps(steps)
        if unknown := set(fields or ()) - set(FIELD_ROLES):
            raise RanktraceError(f"{min(unknown)} is no role of a field; the roles are {', '.join(FIELD_ROLES)}")
        self.path = Path(path)
        self.source = source = Source(self.path, earlier=self._earlier_source)
        self._workers = workers_for(self.path, scheduler)
        names = [PurePosixPath(name) for name in source.sizes]
        notes = [_read_json(source, str(name)) for name in names if name.match("launch-*.json")]
        self._statuses = {
            str(note.get("launch")): s if type(s := note.get("status")) is int else None for note in notes
        }
        self._layout = layout
        processes = self._read_processes(names)
        # A bundle may have been unzipped inside its trace folder. It is never taken for a part of it.
        recorded = [process for process in processes if process.info.keyed is None]
        self.is_bundle = not recorded
        manifest = self._read_manifest(names, processes) if self.is_bundle else {}
        self._format = manifest.get("format", FORMAT_VERSION)
        self.text_was_chosen = self.is_bundle and manifest.get("text") != "none"
        self.losses_were_chosen = bool(manifest.get("losses"))
        self.holds_text = not self.is_bundle or self.text_was_chosen or self._format == 1
        # What a bundle that was cut to size says of the full run.
        self.carried: dict[str, Any] | None = manifest.get("cut")
        recordings = find_recordings(recorded or processes)
        self.recordings = len(recordings)
        self.number = self.recordings if run is None else run
        if not 1 <= self.number <= self.recordings:
            raise RanktraceError(f"there is no run {run}: {self.path} holds {self.recordings}")
        started = min(attempt.started for attempt in recordings[self.number - 1])
        self.has_later_command = run is None and any(self._is_later(note, recordings, started) for note in notes)
        self._options = Options(dict(fields or {}), dict(roles or {}), self._tokenizer(tokenizer, recordings, names))
        own, previous = recordings[self.number - 1], sum(recordings[: self.number - 1], [])
        named = Trace(after).attempts if after else None
        self._manifest = manifest
        self.attempts: list[Run]
        if self.steps is None:
            self.attempts = self._runs(own, named or self._runs(previous, []), named is not None)
            self.steps = stated_window(manifest)
        else:
            self.attempts = self._runs_within(self.steps, own, previous, named)
        self._recorded = self.run
        for attempt in self.attempts:
            attempt.is_excerpt = self.carried is not None
            attempt.carried = carried_outcomes(manifest, attempt.info.run)
            if steps is not None and attempt.window is not None:
                attempt.carried = not_carried(attempt.carried)

    @property
    def run(self) -> Run:
        """The last attempt that delivered batches, or else the last."""
        return next((run for run in reversed(self.attempts) if run.all(PassBegan)), self.attempts[-1])

    def redacted(self, losses: bool = False) -> Trace:
        """This trace as a default bundle shows it: its findings quote no sample, id, message, source line or path.

        With `losses`, as a bundle that was made with `--losses` shows it.
        """
        if self.carried is not None and self.text_was_chosen:
            raise RanktraceError(
                f"{self.path} was cut to size with text in its findings; --text shows them as they are"
            )
        if self.carried is not None and self.losses_were_chosen and not losses:
            raise RanktraceError(f"{self.path} was cut to size with losses in its findings; --text shows them")
        from ranktrace_analyzer.redaction.views import Redaction  # only some commands need it

        views = Redaction([*self.attempts[0].earlier, *self.attempts], losses=losses).unquoted
        redacted = copy.copy(self)
        redacted.attempts, redacted.holds_text = views[-len(self.attempts) :], False
        redacted.carried = self.shareable_cut()
        return redacted

    def shareable_cut(self) -> dict[str, Any] | None:
        """`carried`, as today's bundles may hold it."""
        if self.carried is None or self._format > 1:
            return self.carried
        roots = (root for run in self.attempts for event in run.all(PassBegan) for root in event.roots)
        return without_quotations(self.carried, max((root.length or 0 for root in roots), default=0))

    def table(self, name: str) -> pl.LazyFrame:
        """A table of the trace format, for all ranks and attempts, with `rank` and `attempt` columns added."""
        if name not in TABLES:
            raise RanktraceError(f"there is no table named {name}; the tables are {', '.join(TABLES)}")
        from ranktrace_analyzer.reading.lazy import scan_table

        return scan_table(self.attempts, name)

    def check(
        self,
        *,
        select: Iterable[str] = (),
        ignore: Iterable[str] = (),
        require: Iterable[str] = (),
        rules: Iterable[Rule] = (),
        on_rule: Callable[[str], None] | None = None,
    ) -> Report:
        """Run the built-in rules and your own `rules`. The other options are those of `ranktrace check`."""
        known = built_in_rules() | {rule.name: rule for rule in rules}
        selected, ignored, required = (
            {find_rule(name, known).name for name in ([names] if isinstance(names, str) else names)}
            for names in (select, ignore, require)
        )
        if both := required & ignored:
            raise RanktraceError(f"{min(both)} is both required and ignored")
        chosen = [rule for name, rule in known.items() if name in (selected or known.keys()) - ignored | required]
        if self.carried is not None:
            return self._named(carried_report(self.carried, [rule.name for rule in chosen], required))
        report = self._named(check_runs(self.attempts, chosen, required, on_rule))
        report.remarks += idle_options(self._recorded, self.run, self._options)
        if self.has_later_command:
            report.doubts.append("a later command in this folder has recorded nothing; this is the run before it")
        if self._layout and any(attempt.carried for attempt in self.attempts):
            report.remarks.append("What this bundle carries was judged when it was made, and not with this layout.")
        if self.recordings > 1 and not self.is_bundle:
            report.remarks.append(f"This is run {self.number} of {self.recordings} in the folder; --run picks another.")
        return report

    def _named(self, report: Report) -> Report:
        if self.steps is not None:
            name_window(report, self.steps, self.attempts)
        return report

    def _tokenizer(
        self, given: str | os.PathLike[str] | None, recordings: list[list[Attempt]], names: list[PurePosixPath]
    ) -> dict[str, Any] | None:
        """The one that is named now, or else the one that `record` was given."""
        if given is not None:
            return read_tokenizer(Path(given))
        stored = {f"tokenizer-{launch}.json" for attempt in recordings[self.number - 1] for launch in attempt.launches}
        return next((_read_json(self.source, str(name)) for name in names if name.name in stored), None)

    @staticmethod
    def _is_later(note: dict[str, Any], recordings: list[list[Attempt]], started: float) -> bool:
        known = any(note.get("launch") in attempt.launches for recording in recordings for attempt in recording)
        return not known and isinstance(began := note.get("started"), float) and began > started

    def _read_manifest(self, names: list[PurePosixPath], processes: list[Process]) -> dict[str, Any]:
        manifests = [_read_json(self.source, str(name)) for name in names if name.name == MANIFEST]
        if len(manifests) > 1:
            raise RanktraceError(f"{self.path} holds {len(manifests)} bundles; open one of them")
        if not manifests and any(process.info.redacted for process in processes):
            raise RanktraceError(f"{self.path} is a part of a bundle, without its {MANIFEST}; open the whole bundle")
        manifest = manifests[0] if manifests else {"format": 1, "text": "none"}
        check_format(manifest.get("format"), str(self.path))
        return manifest

    def _read_processes(self, names: list[PurePosixPath]) -> list[Process]:
        folders = sorted("/".join(name.parts[:-1]) for name in names if name.name == "events.arrow")
        distinct: dict[tuple[object, ...], StoredProcess] = {}
        for process in (StoredProcess(self.source, folder) for folder in folders):
            if ProcessInfo in process.kinds:
                info = process.info
                # Copying node folders together may bring a process twice, one copy newer than the other.
                key = (info.launch, info.rank, info.started)
                distinct[key] = max(distinct.get(key, process), process, key=lambda each: each.last_time)
        if distinct:
            return [with_end(process, self._statuses.get(process.info.launch)) for process in distinct.values()]
        if folders:
            raise NoRecordingError(f"{self.path} is cut short before its first event")
        if self._statuses:
            raise EmptyTraceError(f"{self.path} is empty: the command has not used a DataLoader or a torch model")
        raise NoRecordingError(f"{self.path} holds no ranktrace recording; make one with `ranktrace record`")

    def _as_recorded(self, attempts: list[Attempt], is_named: bool = False) -> list[Run]:
        runs = []
        for index, attempt in enumerate(attempts):
            run = Run(attempt, self._statuses, self._layout, self._workers)
            if (window := stated_window(self._manifest, run.info.run)) is not None:
                run = marked(run, window)
            run.is_last = not any(attempt.launches & later.launches for later in attempts[index + 1 :])
            run.named_earlier = is_named and index == 0
            runs.append(run)
        return runs

    def _runs(self, attempts: list[Attempt], earlier: list[Run], is_named: bool = False) -> list[Run]:
        runs: list[Run] = []
        for recorded in self._as_recorded(attempts, is_named):
            run = interpreted(recorded, self._options)
            run.is_last, run.named_earlier = recorded.is_last, recorded.named_earlier
            run.earlier = [*earlier, *runs] if can_see(run, runs) else []
            runs.append(renumbered(run))
        return runs

    def _window_of(self, run: Run, earlier_steps: int) -> range:
        """The steps to read of one attempt."""
        return self.steps or range(OPEN)

    def _runs_within(
        self, steps: range, attempts: list[Attempt], previous: list[Attempt], named: list[Run] | None
    ) -> list[Run]:
        if self.carried is not None or stated_window(self._manifest) is not None:
            raise RanktraceError(f"{self.path} already holds only a part of its run, so --steps cannot cut it")
        recorded = self._as_recorded(attempts, named is not None)
        offsets = steps_before([*(named or self._as_recorded(previous)), *recorded])[-len(recorded) :]
        windows = list(map(self._window_of, recorded, offsets))
        runs = runs_within(recorded, offsets, windows, self._options, lambda: named or self._runs(previous, []))
        if all(run.window == range(0) for run in runs):
            hint = "; --run picks another of the folder's runs" if self.recordings > 1 else ""
            raise NoStepsError(f"the run has nothing in {name_steps(steps)}{_extent(recorded, offsets)}{hint}")
        return runs

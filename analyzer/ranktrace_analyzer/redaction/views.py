"""The unquoted and the bundled run, each made of processes that redact another's events and tables as they are read."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ranktrace.format.arrow import BARE
from ranktrace.format.events import EVENTS, Event, ProcessInfo, TokenizerFile
from ranktrace.format.tables import TABLES, Privacy, Table
from ranktrace_analyzer.reading.attempts import Attempt
from ranktrace_analyzer.reading.keys import keys_of
from ranktrace_analyzer.reading.processes import Process, ProcessView, RowFilter
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window import can_see
from ranktrace_analyzer.redaction import tables, tokens
from ranktrace_analyzer.redaction.contents import with_content_numbers, with_dispatched_indices
from ranktrace_analyzer.redaction.events import PublicEvents
from ranktrace_analyzer.redaction.names import Numbering
from ranktrace_analyzer.redaction.results import public_values
from ranktrace_analyzer.redaction.scope import Scope
from ranktrace_analyzer.redaction.selection import Selection

_REDUCERS = tables.REDUCERS | {"sequences": tokens.REDUCERS}
_KEPT = (Privacy.PUBLIC, Privacy.DIGEST, Privacy.LOSS)  # in the unquoted run
_PRIVATE_TABLES = {
    name for name, table in TABLES.items() if all(each.privacy is Privacy.PRIVATE for each in table.columns.values())
}
_PLACE = ("pass_id", "batch", "slot")
# What a sample's text is, for those who opt in to it.
_TEXT = {"samples": ("label", "roles", "id"), "sequences": tokens.REDUCERS[-1].gives}


def as_arrow(frame: pl.DataFrame, table: str) -> pa.Table:
    schema = pa.schema([BARE[table].field(name) for name in frame.columns])
    return frame.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(schema)


def _with_privacy(table: str, columns: Sequence[str], *kinds: Privacy) -> list[str]:
    return [name for name in columns if TABLES[table].columns[name].privacy in kinds]


def _reducers_for(table: str, wanted: set[str]) -> list[tables.Reducer]:
    offered = [reducer for reducer in _REDUCERS.get(table, ()) if wanted.intersection(reducer.gives)]
    return next(([reducer] for reducer in offered if wanted.issubset(reducer.gives)), offered)


def _replaced(chunk: pa.Table, changed: pl.DataFrame, table: str, columns: Sequence[str]) -> pa.Table:
    """Columns that are not changed are not converted."""
    new = as_arrow(changed, table)
    return pa.Table.from_arrays([(new if name in changed.columns else chunk)[name] for name in columns], list(columns))


class _Unquoted(ProcessView):
    def __init__(self, scope: Scope, process: Process, rank: int | None) -> None:
        super().__init__(process)
        public = PublicEvents(scope, process, rank)
        self._events = public.by_kind
        self.info = self._events[ProcessInfo][0]
        self.info.layout = list(scope.run.stated_layout.items())
        if scope.text.has_any and (files := process.all(TokenizerFile)):
            self._events[TokenizerFile] = [TokenizerFile(each.id, each.json) for each in files]
        self.kinds, self.last_time = list(self._events), process.last_time - scope.start
        self._scope = scope
        self._owner = None if rank is None else tables.owner_of(scope, rank, public.structures)
        self.table_sizes = {table: size for table, size in self.table_sizes.items() if table not in _PRIVATE_TABLES}
        if rank is None:
            self.table_sizes = {}

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return self._events.get(kind, [])

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        if self._owner is None or table in _PRIVATE_TABLES:
            return
        changed = [name for name in columns if name not in _with_privacy(table, columns, *_KEPT)]
        reducers = _reducers_for(table, set(_with_privacy(table, columns, Privacy.REDUCED)))
        needed = [*changed, *(name for reducer in reducers for name in (*reducer.gives, *reducer.needs))]
        needed += _PLACE if table in _TEXT and self._scope.text.has_any else ()
        for chunk in self.inner.chunks(table, list(dict.fromkeys([*columns, *needed])), where):
            if changed:
                frame = pl.DataFrame(chunk.select(list(dict.fromkeys(needed))))
                reduced = self._reduced(self._owner, table, frame, reducers, changed)
                chunk = _replaced(chunk, self._with_text(self._owner, table, chunk, frame, reduced), table, columns)
            yield chunk.select(list(columns))

    def _reduced(
        self, owner: tables.Owner, table: str, frame: pl.DataFrame, reducers: list[tables.Reducer], names: list[str]
    ) -> pl.DataFrame:
        given = {name for reducer in reducers for name in reducer.gives}
        for reducer in reducers:
            frame = reducer.reduce(owner, frame)
        columns = []
        for name in names:
            privacy, column = TABLES[table].columns[name].privacy, frame[name]
            if privacy is Privacy.TIME:
                column = column - self._scope.start
            elif privacy is Privacy.RENAMED:
                column = column.replace(
                    {value: self._scope.renamed(name, value) for value in column.unique(maintain_order=True)}
                )
            elif privacy is not Privacy.REDUCED or name not in given:
                column = column.clear(len(column))
            columns.append(column)
        return pl.DataFrame(columns)

    def _with_text(
        self, owner: tables.Owner, table: str, chunk: pa.Table, frame: pl.DataFrame, reduced: pl.DataFrame
    ) -> pl.DataFrame:
        names = [name for name in _TEXT.get(table, ()) if name in reduced.columns]
        if not names or not self._scope.text.has_any:
            return reduced
        is_kept = pl.Series(self._scope.text.covers(self._scope.run, owner.rank, chunk, _PLACE))
        return reduced.with_columns(frame[name].zip_with(is_kept, reduced[name]) for name in names)


class _Bundled(ProcessView):
    """`judged` is the unquoted run with no text, from which the numbers that replace digests are worked out."""

    def __init__(self, process: Process, judged: Run, rank: int, key: int) -> None:
        super().__init__(process)
        self._judged, self._rank, self._key = judged, rank, key

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        if table == "values":
            if (values := public_values(self._judged).get(self._rank)) is not None:
                yield values.select(list(columns))
            return
        digests = _with_privacy(table, columns, Privacy.DIGEST)
        for chunk in self.inner.chunks(table, BARE[table].names if table == "samples" else columns, where):
            changed = pl.DataFrame({name: np.zeros(len(chunk), np.uint64) for name in digests})
            if table == "samples":
                frame = with_dispatched_indices(self._judged, self._rank, pl.DataFrame(chunk))
                if "content" in columns:
                    frame = with_content_numbers(self._judged, self._rank, self._key, frame)
                changed = frame.select(columns).with_columns(changed.drop("content", strict=False))
            yield _replaced(chunk, changed, table, columns) if changed.width else chunk


def _tells_of_losses(declaration: Any) -> bool:
    parts = declaration.columns if isinstance(declaration, Table) else keys_of(declaration)
    return any(part.privacy is Privacy.LOSS for part in parts.values())


_LOSS_TABLES = {name for name, table in TABLES.items() if _tells_of_losses(table)}
_LOSS_EVENTS = set(filter(_tells_of_losses, EVENTS.values()))


class _WithoutLosses(ProcessView):
    def __init__(self, inner: Process) -> None:
        super().__init__(inner)
        self.kinds = [kind for kind in inner.kinds if kind not in _LOSS_EVENTS]
        self.table_sizes = {table: size for table, size in inner.table_sizes.items() if table not in _LOSS_TABLES}

    def all[Kind: Event](self, kind: type[Kind]) -> list[Kind]:
        return [] if kind in _LOSS_EVENTS else self.inner.all(kind)

    def chunks(self, table: str, columns: Sequence[str], where: RowFilter | None = None) -> Iterator[pa.Table]:
        return iter(()) if table in _LOSS_TABLES else self.inner.chunks(table, columns, where)


class Redaction:
    """Some runs in both stages. Only the bundled ones hold `text`, so what is judged of the others quotes none."""

    def __init__(self, runs: Sequence[Run], text: Selection | None = None, losses: bool = False) -> None:
        processes = [process for run in runs for process in (*run.processes.values(), *run.helpers)]
        start = min(process.info.started for process in processes)
        key, number = int.from_bytes(os.urandom(7), "little") + 2**60, Numbering()
        selections = [Selection()] if text is None else [Selection(), text]
        self.unquoted: list[Run] = []
        self.with_text: list[Run] = []  # the same, but for the samples whose text was chosen
        self.bundled: list[Run] = []
        for index, run in enumerate(runs, 1):
            scopes = [Scope(run, f"run-{index}", start, key, number, chosen) for chosen in selections]
            views = [_unquoted(scope) for scope in scopes]
            bundled = _bundled(views[-1], views[0], key, losses)
            for view in views:
                view.as_bundle = bundled
            self.unquoted.append(views[0])
            self.with_text.append(views[-1])
            self.bundled.append(bundled)
            run.forget_table("samples")
        for stage in (self.unquoted, self.with_text, self.bundled):
            for index, (view, run) in enumerate(zip(stage, runs)):
                view.earlier, view.is_last = stage[:index] if can_see(run, runs[:index]) else [], run.is_last
                view.named_earlier, view.is_excerpt = run.named_earlier, run.is_excerpt


def _unquoted(scope: Scope) -> Run:
    run = scope.run
    ranks: dict[int, Process] = {rank: _Unquoted(scope, process, rank) for rank, process in run.processes.items()}
    helpers: list[Process] = [_Unquoted(scope, helper, None) for helper in run.helpers]
    statuses = {scope.launch(name): status for name, status in run.statuses.items()}
    view = Run(Attempt(run.world, ranks, helpers), statuses, run.stated_layout)
    view.has_values, view.digest_key, view.carried = run.has_values, run.digest_key, run.carried
    return view


def _bundled(run: Run, judged: Run, key: int, losses: bool) -> Run:
    ranks: dict[int, Process] = {rank: _Bundled(process, judged, rank, key) for rank, process in run.processes.items()}
    return run.with_processes(ranks if losses else {rank: _WithoutLosses(own) for rank, own in ranks.items()})

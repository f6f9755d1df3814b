"""Applies what the user says about a run, and tells of an option that had no effect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ranktrace.format.events import Structure, Tokenizer
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.interpreting.conclusions import WithConclusions
from ranktrace_analyzer.interpreting.failures import WithFailuresRead
from ranktrace_analyzer.interpreting.fields import WithChosenFields, is_named
from ranktrace_analyzer.interpreting.tokenizers import (
    Learner,
    WithMarkers,
    WithTokenizer,
    describe_tokenizer,
    tokenizer_in_folder,
)
from ranktrace_analyzer.reading.processes import Process
from ranktrace_analyzer.reading.run import Run


@dataclass(frozen=True)
class Options:
    """Those given after the run. They go before those that it was recorded with."""

    fields: dict[str, str]
    roles: dict[str, str]
    tokenizer: dict[str, Any] | None  # as `read_tokenizer` gives it


def interpreted(run: Run, options: Options) -> Run:
    if run.info.keyed is not None:  # a bundle holds conclusions, and too little to draw others
        return run
    roles, fields = options.roles or run.info.roles, run.info.fields | options.fields
    ranks: dict[int, Process] = {}
    if options.tokenizer is not None:
        events = describe_tokenizer(run, options.tokenizer, roles)
    else:
        events = tokenizer_in_folder(run, roles)
    if events:
        for rank, process in run.processes.items():
            ranks[rank] = WithTokenizer(process, events if rank == run.ranks[0] else events[:1])
    else:
        learner = Learner(run, roles)
        ranks = {rank: WithMarkers(process, learner) for rank, process in run.processes.items()}
    if any(stream.spare for structure in run.all(Structure) for stream in structure.streams):
        ranks = {rank: WithChosenFields(process, run, rank, fields) for rank, process in ranks.items()}
    ranks = {rank: WithFailuresRead(process, run, rank) for rank, process in ranks.items()}
    first = ranks[run.ranks[0]] = WithConclusions(ranks[run.ranks[0]])
    read = first.run = run.with_processes(ranks)
    read.helpers = [WithFailuresRead(helper, run, None) for helper in run.helpers]
    return read


def _field_remark(run: Run, role: str, name: str) -> str | None:
    structures = run.all(Structure)
    streams = [stream for structure in structures for stream in structure.streams]
    if not any(is_named(path, name) for structure in structures for path, _, _ in structure.fields):
        return "no batch has a field of that name"
    if role == "ignore":
        is_used = any(is_named(path, name) for own in streams for path in vars(own).values() if isinstance(path, str))
        return "it decided how the rows were stored; give it to `record`" if is_used else None
    if any(is_named(getattr(stream, role, None), name) for stream in streams):
        return None
    if run.info.fields.get(role) == name:
        return "that field's type or shape does not fit the role"
    return "the trace does not hold that field's values; give it to `record`"


def idle_options(recorded: Run, checked: Run, options: Options) -> Iterator[str]:
    """`checked` is `recorded`, or its redacted view. No remark quotes a name."""
    if recorded.info.keyed is not None:
        given = {"--field": options.fields, "--role": options.roles, "--tokenizer": options.tokenizer}
        for option in filter(given.get, given):
            yield f"{option} had no effect: a bundle holds too little to apply it to."
        return
    for role, name in (recorded.info.fields | options.fields).items():
        if why := _field_remark(recorded, role, name):
            yield f"--field {role} had no effect: {why}."
    if options.tokenizer is not None and not scans(checked):
        yield "--tokenizer had no effect: no batch holds token ids."
    if (options.roles or recorded.info.roles) and not any(scan.counts.turns for scan in scans(checked)):
        if any(event.markers for event in recorded.all(Tokenizer)):
            yield "--role had no effect: no row holds those markers."
        else:
            yield "--role had no effect: the trace holds no tokenizer to spell the markers with; add --tokenizer."
    if recorded.info.id_field and all(own["id"].null_count == len(own) for _, own in recorded.chunks("samples", "id")):
        yield "--id-field had no effect: no sample or batch has one value a sample under that name."
    if recorded.stated_layout and recorded.world == 1:
        yield "--layout had no effect: the run has one rank."

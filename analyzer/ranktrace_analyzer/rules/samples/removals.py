"""For `dropped-samples`: those that were lost to a dataset filter, or to an exception that the job caught."""

from collections.abc import Iterator

from ranktrace.format.events import Filter, Raised
from ranktrace_analyzer.derived.loaders.epochs import Loader, loaders
from ranktrace_analyzer.derived.ranks.failures import fatal_failures
from ranktrace_analyzer.derived.samples.indices import fetched_indices
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of, name_numbers
from ranktrace_analyzer.reading.run import Run


def filtered_rows(run: Run) -> Iterator[Finding]:
    events = [*run.all(Filter), *(event for helper in run.helpers for event in helper.all(Filter))]
    alike: dict[tuple[object, ...], list[Filter]] = {}
    for event in events:
        alike.setdefault((event.site, event.root.length, event.before, event.after), []).append(event)
    for group in alike.values():
        event, root = group[0], group[0].root
        count, library = event.before - event.after, event.library
        users = (each.name for each in loaders(run) if root in each.first.info.roots)
        why = [f"the filter's description: {event.description}"] if event.description else []
        yield Finding(
            f"{library or 'the job'} filtered out {count:,} of {count_of(event.before, 'row')} before any loader",
            severity="warning" if library else "note",
            ranks=[each.rank for each in group if each.rank >= 0],
            dataset=next(users, None),
            samples=event.removed,
            count=count,
            where=event.site,
            notes=[f"removed: {name_numbers('row', event.removed, 12)}", *why],
            help="see whether truncation left them nothing to train on, and if so raise `max_length`"
            if library
            else "",
        )


def skipped_batches(run: Run, loader: Loader) -> Iterator[Finding]:
    own = {(rank, each.id) for epoch in loader.epochs for rank, each in epoch.passes.items()}
    fatal = [failure.fetch for failure in fatal_failures(run)]
    caught = [
        event
        for event in run.all(Raised)
        if event.how == "fetch" and (event.rank, event.place[0]) in own and event not in fatal
    ]
    # A trace that stops at the exception does not show that the job went on.
    if caught := [event for event in caught if run.processes[event.rank].ended]:
        yield Finding(
            f"{count_of(len(caught), 'batch')} raised {caught[0].type or 'an exception'} and the job went on",
            severity="note",
            ranks=[event.rank for event in caught],
            dataset=loader.name,
            samples=[sample for event in caught for sample in fetched_indices(run, event.rank, event)],
            where=f"{loader.site}, {loader.name} loader",
        )

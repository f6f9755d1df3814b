"""The rows that were removed before any loader, and the datasets that a loader's data went through."""

from ranktrace.format.events import Filter, Root, Shrunk
from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.reading.run import Run


def filters(run: Run) -> list[list[Filter]]:
    """For each filter, the events of the processes that ran it."""
    events = [*run.all(Filter), *(event for helper in run.helpers for event in helper.all(Filter))]
    alike: dict[tuple[object, ...], list[Filter]] = {}
    for event in events:
        alike.setdefault((event.site, event.root.length, event.before, event.after), []).append(event)
    return list(alike.values())


def lineage(run: Run, loader: Loader) -> list[Root]:
    """Its root datasets, and those that a map made them of."""
    roots = list(loader.first.info.roots)
    for event in reversed(run.processes[loader.first.rank].all(Shrunk)):
        if event.result in roots:
            roots.append(event.root)
    return roots

"""Words for where a rank was."""

from ranktrace_analyzer.derived.ranks.endings import Doing, Ending, endings, last_samples
from ranktrace_analyzer.findings.evidence import Lines
from ranktrace_analyzer.findings.wording import name_numbers, name_ranks
from ranktrace_analyzer.reading.run import Run

_SHOWN_GROUPS = 8


def describe_doing(doing: Doing) -> str:
    """`waiting in all_gather at train.py:40`."""
    if doing.state == "in collective":
        return f"waiting in {doing.what} at {doing.site}"
    return f"{doing.state} at {doing.site}" if doing.site else doing.state


def describe_batch(run: Run, rank: int) -> str:
    """A rank's last: `batch 3 of train epoch 1 (samples 4 and 9)`."""
    ending = endings(run)[rank]
    if ending.epoch is None:
        return "no batch"
    samples = last_samples(run, rank)
    held = f" ({name_numbers('sample', samples)})" if samples else ""
    return f"batch {ending.batch} of {ending.epoch.loader.name} {ending.epoch.label}{held}"


def describe_endings(run: Run) -> Lines:
    """One line for each place, the rarest first: the odd rank out is usually the cause."""
    groups: dict[Ending, list[int]] = {}
    for rank, ending in endings(run).items():
        groups.setdefault(ending, []).append(rank)
    lines, read = [], "the trace" if run.window is None else "these steps"
    for ending, ranks in sorted(groups.items(), key=lambda entry: len(entry[1]))[:_SHOWN_GROUPS]:
        whose = f" on rank {ranks[0]}" if len(ranks) > 1 and ending.epoch else ""
        place = f"after {describe_batch(run, ranks[0])}{whose}" if ending.epoch else f"with no batch in {read}"
        lines.append(f"{name_ranks(ranks)}: {describe_doing(ending.doing)}, {place}")
    return Lines(lines)

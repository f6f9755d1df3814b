"""One line on how far a running job has come, and on what each rank is doing."""

from collections import defaultdict

from ranktrace_analyzer.derived.loaders.epochs import training_loaders
from ranktrace_analyzer.derived.loaders.steps import updates
from ranktrace_analyzer.derived.losses.batches import losses_of
from ranktrace_analyzer.derived.ranks.endings import endings, long_stall
from ranktrace_analyzer.derived.ranks.failures import line_of
from ranktrace_analyzer.findings.wording import name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.watching.pulses import SILENT_SECONDS, Pulses

_SHOWN_STATES = 6


def _progress(run: Run) -> str:
    if not len(steps := updates(run, "step")["step"]):
        return "no step yet"
    step = int(steps.to_numpy().max())
    losses = [losses_of(run, loader).filter(step=step) for loader in training_loaders(run) if run.has_losses]
    levels = [level for own in losses for level in own["level"]]
    return f"step {step}, loss {sum(levels) / len(levels):.4g}" if levels else f"step {step}"


def _state(run: Run, rank: int, pulses: Pulses) -> str:
    process, doing = run.processes[rank], endings(run)[rank].doing
    if doing.state in ("failed", "exited"):
        return f"failed at {doing.site}" if doing.site else doing.state
    if not process.ended and pulses.silence(process) >= SILENT_SECONDS:
        return "silent: killed, or its machine or disk does not answer"
    # Ranks are often in a collective or pause for a moment, and that is no news.
    if (stall := long_stall(run, rank)) is None:
        return "exited" if process.ended else "running"
    if doing.state == "in collective":
        return f"waiting in {doing.what} at {doing.site}"
    return f"alive, with no batch for {stall.seconds:,} s or more, at {line_of(stall.frames)}"


def rank_states(run: Run, pulses: Pulses) -> str:
    """The rarest first."""
    groups = defaultdict(list)
    for rank in run.ranks:
        groups[_state(run, rank, pulses)].append(rank)
    if run.missing_ranks:
        groups["not seen"] = run.missing_ranks
    ordered = sorted(groups.items(), key=lambda entry: len(entry[1]))[:_SHOWN_STATES]
    return "; ".join(f"{name_ranks(ranks)} {state}" for state, ranks in ordered)


def status_line(run: Run, states: str) -> str:
    return f"{_progress(run)}; {states}"

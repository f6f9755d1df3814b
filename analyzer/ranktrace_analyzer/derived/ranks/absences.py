"""Where a rank was while others waited for it in a collective."""

from typing import Any

import polars as pl

from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.samples.deliveries import of_passes
from ranktrace_analyzer.findings.wording import name_numbers
from ranktrace_analyzer.reading.processes import Event
from ranktrace_analyzer.reading.run import Run

LONG_STALL_SECONDS = 30  # ranks often wait a while for one that saves a checkpoint


def failures_of(run: Run, rank: int) -> list[Event]:
    return [event for event in run.processes[rank].events("failure") if event["how"] != "fetch"]


def is_own_fault(failure: Event) -> bool:
    return not {"timeout", "peer-lost"} & set(failure.get("signs", ()))


def _line(event: Event) -> str:
    frames = event.get("frames") or [{"file": "?", "line": 0}]
    frame = next((frame for frame in reversed(frames) if not frame.get("library")), frames[-1])
    return f"{frame['file'].rpartition('/')[2]}:{frame['line']}"


def whereabouts(run: Run, rank: int, last: dict[str, Any] | None, since: float, gave_up: bool) -> str | None:
    """What a rank did instead of entering; None if its trace may merely stop before it did."""
    process, failures = run.processes[rank], failures_of(run, rank)
    if process.cut:
        return None
    stalls = [each for each in process.events("stall")[-1:] if each["time"] > max(since, last["time"] if last else 0)]
    stalls = [each for each in stalls if each["time"] >= process.last_time - 2]
    if failures and is_own_fault(failures[0]):
        return f"had failed with {failures[0]['type']} at {_line(failures[0])}"
    if last and (last["left"] == "error" or last["left"] is None and stalls):
        return f"was waiting in {last['op']} at {last['site']}"
    if failures:
        return f"was waiting at {_line(failures[0])}"
    if process.ended:
        return "ran to its end without it"
    if stalls and (gave_up or stalls[0]["seconds"] >= LONG_STALL_SECONDS):
        return f"had stood at {_line(stalls[0])} for {stalls[0]['seconds']} seconds or more"
    return None


def last_samples(run: Run, rank: int) -> list[str]:
    own = [each for each in passes(run).values() if each.rank == rank and each.batches]
    if not own:
        return []
    last = of_passes(run, own[-1:], "batch", "sample").filter(pl.col("batch") == pl.col("batch").max())
    if not len(last):
        return []
    samples = [sample for sample in last["sample"] if sample >= 0]
    held = f", with {name_numbers('sample', samples)}" if samples else ""
    return [f"rank {rank}'s last batch was batch {last['batch'][0]} of the loader at {own[-1].info['site']}{held}"]

"""Sorts the processes of a folder into attempts: the ranks that worked together at one time."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from ranktrace.format.events import PassBegan, ProcessInfo
from ranktrace_analyzer.reading.processes import Process

# How far the clocks of a run's nodes may differ: with only a port to go by, and with a launcher's id.
CLOCK_SLACK_SECONDS, ID_SLACK_SECONDS = 5.0, 120.0
CLAIMED_WORLD = ("num_replicas", "num_processes", "world_size")  # a sampler's settings


@dataclass
class Attempt:
    world: int
    ranks: dict[int, Process]
    helpers: list[Process] = field(default_factory=list)  # launchers and children that are no rank

    @property
    def started(self) -> float:
        return min(process.info.started for process in self.ranks.values())

    @property
    def stopped(self) -> float:
        return max(process.last_time for process in self.ranks.values())

    @property
    def launches(self) -> set[str]:
        return {process.info.launch for process in self.ranks.values()}

    @property
    def info(self) -> ProcessInfo:
        return next(iter(self.ranks.values())).info

    @property
    def run_id(self) -> str:
        return self.info.run


def _launches_ranks(process: Process, others: list[Process]) -> bool:
    """A pod or a scheduler may give a launcher a rank. It reads nothing, and outlasts a rank that clashes with it."""
    info = process.info
    if info.in_group or process.all(PassBegan):
        return False
    inside = (each for each in others if info.started < each.info.started and each.last_time <= process.last_time)
    workers = (each.info for each in inside if each.info.in_group or each.all(PassBegan))
    return any(each.rank is not None and (each.world != info.world or each.rank == info.rank) for each in workers)


def _trains_alone(process: Process) -> bool:
    """A scheduler's task that trains with no group, and shards by no sampler, is one run of a sweep."""
    if not process.info.by_scheduler or not process.table_sizes.get("updates"):
        return False
    layers = (layer for event in process.all(PassBegan) for layer in event.chain)
    return not any(layer.settings.get(name) == process.info.world for layer in layers for name in CLAIMED_WORLD)


def _has_own_run(process: Process) -> bool:
    """A child that only calls a model without gradients, as a pool's worker may, is a part of its parent's run."""
    passes = process.all(PassBegan)
    is_scorer = all(each.source == "model" for each in passes) and not process.table_sizes.get("updates")
    return bool(passes) and not (process.info.child and is_scorer)


def _awaits(attempt: Attempt, process: Process) -> bool:
    """Whether it lacks this rank, and its own were all running when this one began."""
    info = process.info
    is_alike = (attempt.run_id, attempt.world) == (info.run, info.world) and info.rank not in attempt.ranks
    return is_alike and all(each.info.in_group and each.last_time >= info.started for each in attempt.ranks.values())


def _split_launch(processes: list[Process]) -> list[Attempt]:
    """The attempts that one `ranktrace record` saw. A rank that appears again begins a new one."""
    grouped = {process.info.rank for process in processes if process.info.in_group}
    attempts: list[Attempt] = []
    current: dict[tuple[str, int, int], Attempt] = {}
    helpers: list[Process] = []
    strays: list[Process] = []
    for process in sorted(processes, key=lambda process: process.info.started):
        info = process.info
        # A program that a rank starts inherits its RANK. A rank that dies before it joins the group does not overlap.
        inherited = not info.in_group and info.rank in grouped
        key = (info.run, info.restart, info.world)
        # Each node counts its own restarts, so the ranks of one group may disagree on them.
        if info.in_group and (key not in current or info.rank in current[key].ranks):
            key = next((own for own, each in reversed(current.items()) if _awaits(each, process)), key)
        holder = current[key].ranks.get(info.rank) if key in current and info.rank is not None else None
        is_inherited = inherited and holder and holder.last_time >= info.started
        if info.rank is None or is_inherited or _trains_alone(process) or _launches_ranks(process, processes):
            (strays if _has_own_run(process) else helpers).append(process)
            continue
        if key not in current or holder:
            current[key] = Attempt(info.world, {})
            attempts.append(current[key])
        current[key].ranks[info.rank] = process
    if not attempts and not strays and helpers:
        strays.append(min(helpers, key=lambda process: process.info.child))
        helpers.remove(strays[0])
    attempts = sorted([*attempts, *(Attempt(1, {0: process}) for process in strays)], key=lambda each: each.started)
    for helper in helpers:
        earlier = [attempt for attempt in attempts if attempt.started <= helper.last_time]
        (earlier or attempts[:1])[-1].helpers.append(helper)
    return attempts


def _seconds_apart(one: Attempt, other: Attempt) -> float:
    return max(one.started, other.started) - min(one.stopped, other.stopped)


def _contested(pieces: list[Attempt]) -> set[Process]:
    """The ranks of pieces that ran at the same time as another with the same run id and the same ranks."""
    found: set[Process] = set()
    latest: dict[tuple[str, int, int], Attempt] = {}
    for piece in pieces:
        key = (piece.run_id, piece.world, min(piece.ranks))
        rival = latest.get(key)
        if rival and rival.stopped > piece.started and not rival.launches & piece.launches:
            found |= {*rival.ranks.values(), *piece.ranks.values()}
        latest[key] = max(rival or piece, piece, key=lambda each: each.stopped)
    return found


def _belong_together(one: Attempt, other: Attempt, contested: set[Process]) -> bool:
    if (one.run_id, one.world) != (other.run_id, other.world) or one.ranks.keys() & other.ranks.keys():
        return False
    # Nodes may know one master by different names, so its address counts only where two runs compete.
    same_master = one.info.master is not None and one.info.master == other.info.master
    if not same_master and contested & {*one.ranks.values(), *other.ranks.values()}:
        return False
    # Unrelated runs reuse a port, a rendezvous id written in a script, and the job id of one allocation.
    has_id = bool(one.run_id) and not one.run_id.startswith("port-")
    slack = math.inf if one.info.run_named else ID_SLACK_SECONDS if has_id else CLOCK_SLACK_SECONDS
    return not one.launches & other.launches and _seconds_apart(one, other) < slack


def _join(pieces: list[Attempt], contested: set[Process], overlapping: bool) -> list[Attempt]:
    attempts: list[Attempt] = []
    for piece in pieces:
        unfilled = (attempt for attempt in reversed(attempts) if len(attempt.ranks) < attempt.world)
        near = (attempt for attempt in unfilled if not overlapping or _seconds_apart(attempt, piece) <= 0)
        if whole := next((attempt for attempt in near if _belong_together(attempt, piece, contested)), None):
            whole.ranks |= piece.ranks
            whole.helpers += piece.helpers
        else:
            attempts.append(piece)
    return attempts


def find_recordings(processes: list[Process]) -> list[list[Attempt]]:
    """The attempts of each recording, oldest first. The launches on a run's several nodes make one recording."""
    by_launch = defaultdict(list)
    for process in processes:
        by_launch[process.info.launch].append(process)
    pieces = sorted(
        (piece for own in by_launch.values() for piece in _split_launch(own)), key=lambda each: each.started
    )
    contested = _contested(pieces)
    # Pieces that overlap in time are joined first, so that one whose partner is lost does not take another's.
    attempts = _join(_join(pieces, contested, overlapping=True), contested, overlapping=False)
    recordings: list[list[Attempt]] = []
    for attempt in attempts:
        launches = attempt.launches
        related = [each for each in recordings if any(launches & other.launches for other in each)]
        recordings = [each for each in recordings if not any(each is other for other in related)]
        recordings.append([*sorted((other for each in related for other in each), key=lambda a: a.started), attempt])
    return recordings

"""Sorts the processes of a folder into attempts: the ranks that worked together at one time."""

from collections import defaultdict
from dataclasses import dataclass, field

from ranktrace_analyzer.reading.processes import Process

CLOCK_SLACK_SECONDS = 5.0


@dataclass
class Attempt:
    world: int
    ranks: dict[int, Process]
    helpers: list[Process] = field(default_factory=list)  # launchers and children that are no rank

    @property
    def started(self) -> float:
        return min(process.info["started"] for process in self.ranks.values())

    @property
    def stopped(self) -> float:
        return max(process.last_time for process in self.ranks.values())

    @property
    def launches(self) -> set[str]:
        return {process.info["launch"] for process in self.ranks.values()}

    @property
    def run_id(self) -> str:
        return next(iter(self.ranks.values())).info["run"]


def _split_launch(processes: list[Process]) -> list[Attempt]:
    """The attempts that one `ranktrace record` saw. A rank that appears again begins a new one."""
    grouped = {process.info["rank"] for process in processes if process.info["in_group"]}
    attempts: list[Attempt] = []
    current: dict[tuple[str, int, int], Attempt] = {}
    helpers, strays = [], []
    for process in sorted(processes, key=lambda process: process.info["started"]):
        info = process.info
        # A program that a rank starts inherits its RANK. A rank that dies before it joins the group does not overlap.
        inherited = not info["in_group"] and info["rank"] in grouped
        key = (info["run"], info["restart"], info["world"])
        holder = current[key].ranks.get(info["rank"]) if key in current else None
        if info["rank"] is None or inherited and holder and holder.last_time >= info["started"]:
            (strays if process.events("pass") else helpers).append(process)
            continue
        if key not in current or holder:
            current[key] = Attempt(info["world"], {})
            attempts.append(current[key])
        current[key].ranks[info["rank"]] = process
    if not attempts and not strays and helpers:
        strays.append(min(helpers, key=lambda process: process.info["child"]))
        helpers.remove(strays[0])
    attempts = sorted([*attempts, *(Attempt(1, {0: process}) for process in strays)], key=lambda each: each.started)
    for helper in helpers:
        earlier = [attempt for attempt in attempts if attempt.started <= helper.last_time]
        (earlier or attempts[:1])[-1].helpers.append(helper)
    return attempts


def _belong_together(one: Attempt, other: Attempt) -> bool:
    if (one.run_id, one.world) != (other.run_id, other.world) or one.ranks.keys() & other.ranks.keys():
        return False
    # A port is reused by unrelated runs, but a name, a rendezvous id or a scheduler's job id is not.
    is_unique = bool(one.run_id) and not one.run_id.startswith("port-")
    apart = max(one.started, other.started) - min(one.stopped, other.stopped)
    return not one.launches & other.launches and (is_unique or apart < CLOCK_SLACK_SECONDS)


def find_recordings(processes: list[Process]) -> list[list[Attempt]]:
    """The attempts of each recording, oldest first. The launches on a run's several nodes make one recording."""
    by_launch = defaultdict(list)
    for process in processes:
        by_launch[process.info["launch"]].append(process)
    pieces = sorted(
        (piece for own in by_launch.values() for piece in _split_launch(own)), key=lambda each: each.started
    )
    attempts: list[Attempt] = []
    for piece in pieces:
        unfilled = (attempt for attempt in reversed(attempts) if len(attempt.ranks) < attempt.world)
        if whole := next((attempt for attempt in unfilled if _belong_together(attempt, piece)), None):
            whole.ranks |= piece.ranks
            whole.helpers += piece.helpers
        else:
            attempts.append(piece)
    recordings: list[list[Attempt]] = []
    for attempt in attempts:
        launches = attempt.launches
        related = [each for each in recordings if any(launches & other.launches for other in each)]
        recordings = [each for each in recordings if not any(each is other for other in related)]
        recordings.append([*sorted((other for each in related for other in each), key=lambda a: a.started), attempt])
    return recordings

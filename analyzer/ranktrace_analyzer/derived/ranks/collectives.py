"""Collectives, matched across ranks: the nth that one member of a group enters goes with the nth of the others."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from ranktrace.format.events import Group
from ranktrace_analyzer.derived.ranks.failures import failures_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.window_steps import stops_early

# These carry no samples, and libraries make some through paths that the recorder does not see. So they are paired
# among themselves, and one that is missed does not put the gathers out of step.
DATA_FREE = ("barrier", "all_reduce", "reduce")

_FORM = ("op", "group", "site", "shape", "dtype", "slots", "aliased", "root", "queued")
_ON_ENTRY = ("time", *_FORM, "step", "pass_id", "batch")


@dataclass(frozen=True)
class Groups:
    members: list[tuple[int, ...]]
    local: (
        pl.DataFrame
    )  # a `rank`'s own `group` number; the `team` that indexes `members`, its `place`, and their count


@derived
def groups(run: Run) -> Groups:
    """Groups of the same ranks count as one, because each rank numbers them in the order of its own first use."""
    teams: dict[tuple[int, ...], int] = {}
    rows = [
        (rank, event.id, teams.setdefault(tuple(members), len(teams)), members.index(rank), len(members))
        for event in run.all(Group)
        if (rank := event.rank) in (members := event.ranks)
    ]
    schema = dict.fromkeys(("rank", "group", "team", "place", "members"), pl.Int32)
    return Groups(list(teams), pl.DataFrame(rows, schema, orient="row"))


@derived
def entries(run: Run) -> pl.DataFrame:
    """One row for each collective that a rank entered, in its order. `left` is `exit`, `error` or null."""
    table = run.read("collectives", "collective", "state", *_ON_ENTRY)
    entered = pl.col("state") == "enter"
    ends = table.select("rank", "collective", left="state").filter(pl.col("left") != "enter")
    return (
        table.filter(entered)
        .drop("state")
        .join(ends, ["rank", "collective"], "left", maintain_order="left")
        .join(groups(run).local, ["rank", "group"], maintain_order="left")
    )


@derived
def paired(run: Run, carries_data: bool) -> pl.DataFrame:
    """The gathers and broadcasts among `entries`, or the rest. Rows with one `team` and `turn` are one collective."""
    data = entries(run).filter(pl.col("op").is_in(DATA_FREE) != carries_data)
    return data.with_columns(turn=pl.int_range(pl.len(), dtype=pl.Int32).over("rank", "team"))


@derived
def turn_counts(run: Run, carries_data: bool) -> list[dict[int, int]]:
    """By team: how many such collectives each member entered, for the members that are in the trace."""
    found = [{rank: 0 for rank in members if rank in run.processes} for members in groups(run).members]
    for rank, team, count in paired(run, carries_data).group_by("rank", "team").len().rows():
        found[team][rank] = count
    return found


@derived
def teams_cut_apart(run: Run, carries_data: bool) -> list[int]:
    """Teams whose ranks a window cuts at different calls, as when they count their steps differently."""
    if run.window is None:
        return []
    # A process numbers its collectives, so its first in the window tells how many came before.
    firsts = dict(entries(run).group_by("rank").agg(pl.col("collective").min()).iter_rows())
    return [
        team
        for team, own in enumerate(turn_counts(run, carries_data))
        if (run.window.start and len({firsts.get(rank) for rank in own}) > 1)
        or (stops_early(run.window) and len({*own.values()}) > 1)
    ]


@derived
def unmatched_teams(run: Run, carries_data: bool) -> list[int]:
    """Teams whose ranks all ended well after unequal counts. Some calls went unseen, so turns cannot be paired.

    Neither can those of the teams that a window cuts apart.
    """
    troubled = {rank for rank in run.ranks if failures_of(run, rank)}
    troubled |= {rank for rank, process in run.processes.items() if process.cut or not process.ended}
    troubled |= set(entries(run).filter(pl.col("left").ne_missing("exit"))["rank"].unique())
    return [
        team
        for team, own in enumerate(turn_counts(run, carries_data))
        if (len({*own.values()}) > 1 and not troubled & {*own}) or team in teams_cut_apart(run, carries_data)
    ]


@derived
def disagreements(run: Run, carries_data: bool) -> pl.DataFrame:
    """The `team` and `turn` of each collective that its ranks entered differently, with a column for each way."""
    data = paired(run, carries_data).filter(~pl.col("team").is_in(unmatched_teams(run, carries_data)))
    ways = ("op", "root", "dtype", "shape")
    differs = {way: pl.col(way).min() != pl.col(way).max() for way in ways}
    hashed = data.select("team", "turn", *(pl.col(way).hash() for way in ways))
    suspects = hashed.group_by("team", "turn").agg(**differs).filter(pl.any_horizontal(ways))
    # Dimensions of size 1 move no value, and a gather may be uneven if its slots list every rank's shape.
    bare = pl.col("shape").str.replace_all(r"\b1\b(, )?", "").str.replace(", ]", "]", literal=True)
    listed = pl.format("[{}]", pl.col("shape").str.join(", "))
    fits = ((pl.col("slots") == listed).fill_null(False) | (pl.col("op") == "gather") & pl.col("slots").is_null()).all()
    shapes = (
        data.join(suspects.filter("shape"), ["team", "turn"], "semi")
        .sort("place")
        .group_by("team", "turn")
        .agg(
            harmless=(bare.n_unique() == 1) | fits & pl.col("slots").is_not_null().any(),
            present=pl.len(),
            uneven=pl.col("slots").is_not_null().all(),
            size=pl.col("members").first(),
        )
        .select("team", "turn", harmless=pl.col("harmless") | pl.col("uneven") & (pl.col("present") < pl.col("size")))
    )
    return (
        suspects.join(shapes, ["team", "turn"], "left")
        .with_columns(pl.col("shape") & ~pl.col("harmless").fill_null(False))
        .filter(pl.any_horizontal(ways))
        .select("team", "turn", *ways)
        .sort("team", "turn")
    )


def place_of_call(call: dict[str, Any]) -> str:
    """A row of `entries`, for `Finding.where`."""
    return f"{call['site']}, rank {call['rank']}, step {call['step']}"

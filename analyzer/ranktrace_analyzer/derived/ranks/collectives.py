"""Collectives, matched across ranks: the nth that one member of a group enters goes with the nth of the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from ranktrace.format.events import Group
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.ranks.failures import failures_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.reading.tables import Tables
from ranktrace_analyzer.reading.window_steps import stops_early

# These carry no samples, and libraries make some through paths that the recorder does not see. So they are paired
# among themselves, and one that is missed does not put the gathers out of step.
DATA_FREE = ("barrier", "all_reduce", "reduce")

_FORM = ("op", "group", "site", "shape", "dtype", "slots", "aliased", "root", "queued")
_ON_ENTRY = ("time", *_FORM, "step", "pass_id", "batch")
_WAYS = ("op", "root", "dtype", "shape")  # in which ranks may disagree
STRETCH_TURNS = 2**12  # are compared by one digest, so that a long run's calls are held only where ranks differ


@dataclass(frozen=True, eq=False)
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
def _entries(share: Tables, known: Groups) -> pl.DataFrame:
    table = share.read("collectives", "collective", "state", *_ON_ENTRY)
    entered = pl.col("state") == "enter"
    ends = table.select("rank", "collective", left="state").filter(pl.col("left") != "enter")
    return (
        table.filter(entered)
        .drop("state")
        .join(ends, ["rank", "collective"], "left", maintain_order="left")
        .join(known.local, ["rank", "group"], maintain_order="left")
        .with_columns(carries_data=~pl.col("op").is_in(DATA_FREE))
        .with_columns(turn=pl.int_range(pl.len(), dtype=pl.Int32).over("rank", "team", "carries_data"))
        .with_columns(stretch=pl.col("turn") // STRETCH_TURNS)
    )


def over_entries(run: Run, function: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.DataFrame:
    """`function` of the collectives that a few ranks at a time entered, in their order. It must give few rows.

    `left` is `exit`, `error` or null. Rows with one `team`, `carries_data` and `turn` are one collective.
    """
    known = groups(run)
    return pl.concat(run.summarise(lambda share: function(_entries(share, known)), "collectives"))


def entries_of(run: Run, rank: int) -> pl.DataFrame:
    return _entries(run.with_rank(rank, "collectives"), groups(run)).filter(rank=rank)


@derived
def gathers_and_broadcasts(run: Run) -> pl.DataFrame:
    return over_entries(run, lambda entries: entries.filter("carries_data"))


@derived
def entries_outside_training(run: Run) -> pl.DataFrame:
    """With those that were sent an evaluation's numbers, though a training batch had been read ahead."""
    training = [key for key, epoch in epoch_of_pass(run).items() if epoch.phase == "train"]
    passes = pl.DataFrame(training, {"rank": pl.Int32, "pass_id": pl.Int32}, orient="row").with_columns(trains=True)
    sent = run.table("numbers", "collective").unique().with_columns(has_numbers=True)

    def chosen(entries: pl.DataFrame) -> pl.DataFrame:
        marked = entries.join(passes, ["rank", "pass_id"], "left", maintain_order="left")
        marked = marked.join(sent, ["rank", "collective"], "left", maintain_order="left")
        return marked.filter(pl.col("trains").is_null() | pl.col("has_numbers")).select(entries.columns)

    return over_entries(run, chosen)


@derived
def _stretches(run: Run) -> pl.DataFrame:
    """For each rank, team and kind, a row for every so many turns."""
    return over_entries(
        run,
        lambda entries: entries.group_by("rank", "team", "carries_data", "stretch").agg(
            calls=pl.len(),
            first=pl.col("collective").min(),
            digest=pl.struct("turn", *_WAYS).hash().sum(),
            all_left=pl.col("left").eq_missing("exit").all(),
        ),
    )


def has_collectives(run: Run) -> bool:
    return len(_stretches(run)) > 0


@derived
def turn_counts(run: Run, carries_data: bool) -> list[dict[int, int]]:
    """By team: how many such collectives each member entered, for the members that are in the trace."""
    found = [{rank: 0 for rank in members if rank in run.processes} for members in groups(run).members]
    own = _stretches(run).filter(carries_data=carries_data)
    for rank, team, count in own.group_by("rank", "team").agg(pl.col("calls").sum()).rows():
        found[team][rank] = count
    return found


@derived
def teams_cut_apart(run: Run, carries_data: bool) -> list[int]:
    """Teams whose ranks a window cuts at different calls, as when they count their steps differently."""
    if run.window is None:
        return []
    # A process numbers its collectives, so its first in the window tells how many came before.
    firsts = dict(_stretches(run).group_by("rank").agg(pl.col("first").min()).iter_rows())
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
    troubled |= set(_stretches(run).filter(all_left=False)["rank"].unique())
    return [
        team
        for team, own in enumerate(turn_counts(run, carries_data))
        if (len({*own.values()}) > 1 and not troubled & {*own}) or team in teams_cut_apart(run, carries_data)
    ]


def _in_differing_stretches(run: Run, carries_data: bool) -> pl.DataFrame:
    is_paired = ~pl.col("team").is_in(unmatched_teams(run, carries_data))
    stretches = _stretches(run).filter(is_paired, carries_data=carries_data)
    keys = ["team", "carries_data", "stretch"]
    differing = stretches.group_by(keys).agg(pl.col("digest").n_unique()).filter(pl.col("digest") > 1)
    if not len(differing):
        return _entries(Tables({}), groups(run))
    return over_entries(run, lambda entries: entries.join(differing, keys, "semi"))


@derived
def disagreements(run: Run, carries_data: bool) -> pl.DataFrame:
    """The `team` and `turn` of each collective that its ranks entered differently, with a column for each way."""
    data = _in_differing_stretches(run, carries_data)
    differs = {way: pl.col(way).min() != pl.col(way).max() for way in _WAYS}
    hashed = data.select("team", "turn", *(pl.col(way).hash() for way in _WAYS))
    suspects = hashed.group_by("team", "turn").agg(**differs).filter(pl.any_horizontal(_WAYS))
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
        .filter(pl.any_horizontal(_WAYS))
        .select("team", "turn", *_WAYS)
        .sort("team", "turn")
    )


def place_of_call(call: dict[str, Any]) -> str:
    """An entry, for `Finding.where`."""
    return f"{call['site']}, rank {call['rank']}, step {call['step']}"

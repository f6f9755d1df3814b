from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import polars as pl

from ranktrace.format.events import Stall
from ranktrace_analyzer.derived.ranks.collectives import (
    disagreements,
    entries_of,
    groups,
    has_collectives,
    over_entries,
    place_of_call,
    teams_cut_apart,
    turn_counts,
    unmatched_teams,
)
from ranktrace_analyzer.derived.ranks.endings import Doing, doing_instead, long_stall
from ranktrace_analyzer.derived.ranks.failures import failures_of, gave_up_waiting, has_failed
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.ranks.call_causes import SAME_ORDER, out_of_step, unequal_lists
from ranktrace_analyzer.rules.ranks.describing import describe_batch, describe_doing
from ranktrace_analyzer.rules.rule import rule

_WAYS = {
    "op": ("operations", SAME_ORDER),
    "root": ("root ranks", "pass the same `src` or `dst`, a global rank, on every rank"),
    "dtype": ("dtypes", "cast to one dtype before the call; an empty tensor is float32 unless told otherwise"),
    "shape": ("shapes", "exchange sizes first, pad to the largest, gather and unpad; or use `all_gather_object`"),
}


@rule
def collective_mismatch(run: Run) -> Iterator[Outcome]:
    """Ranks enter a collective differently, or one never enters it.

    ## What it checks

    The nth gather or broadcast of each rank in a group is paired with the nth of the others, and so is the nth
    barrier or reduction. They must agree on the operation, its root, and the tensor's shape and dtype. If ranks wait in
    one that another never entered, it says where that rank was instead, and where their calls first parted.

    ## Usual causes

    - The last batch is shorter on one rank, or each rank pads its tokens to its own longest row.
    - A gather sits under `if rank == 0`, or after a `continue` that only some ranks take.
    - A list is gathered entry by entry, as a metric's state is, and its length differs from rank to rank.
    - A rank with no rows sends an empty tensor of the default dtype.

    ## How to fix it

    Call collectives on every rank, in one order. For unequal shapes, exchange sizes, pad, gather and unpad.

    ## What it leaves alone

    Uneven slots of the right sizes, objects of any size, reductions inside a model, the parameter gathers of FSDP and
    ZeRO, and a rank whose trace merely ends early. If ranks end well after unequal numbers of calls, it is skipped.
    """
    if not has_collectives(run):
        yield Inapplicable("the job made no collective of its own")
        return
    if run.unrecorded:
        yield Skipped(f"collectives cannot be paired across ranks, because {run.unrecorded[0]}")
        return
    found: dict[str, Finding] = {}
    matched = total = 0
    for team in range(len(groups(run).members)):
        for carries_data in (True, False):
            counts = turn_counts(run, carries_data)[team]
            outcome = _judge(run, team, carries_data) if any(counts.values()) else None
            calls = max(counts.values()) if len(counts) > 1 else 0
            matched, total = matched + calls * (outcome is None), total + calls
            if isinstance(outcome, Finding):
                found.setdefault(outcome.kind, outcome)  # many groups run one line
                break  # the group is out of step, and the rest follows from that
            if outcome:
                yield outcome
    yield from found.values()
    if matched and not found:
        statement = f"ranks agree on the operation, shape and dtype of {count_of(matched, 'collective')}"
        yield Verified(statement, checked=matched, of=total)


def _judge(run: Run, team: int, carries_data: bool) -> Outcome | None:
    counts = turn_counts(run, carries_data)[team]
    if team in teams_cut_apart(run, carries_data):
        return Skipped(f"{name_ranks(counts)} are not at the same collective where these steps begin or end")
    if team in unmatched_teams(run, carries_data):
        return _unequal_counts(counts, carries_data)
    if len(own := disagreements(run, carries_data).filter(team=team)):
        return _differing(run, own.row(0, named=True), carries_data)
    if lacking := set(groups(run).members[team]) - set(counts):
        return Skipped(f"the trace lacks {name_ranks(lacking)}, so their collectives were not compared")
    return _never_entered(run, team, carries_data) if min(counts.values()) < max(counts.values()) else None


def _unequal_counts(counts: dict[int, int], carries_data: bool) -> Skipped:
    most, fewest = (pick(counts, key=lambda rank: counts[rank]) for pick in (max, min))
    nouns = ("gather or broadcast", "gathers or broadcasts")
    if not carries_data:
        nouns = ("barrier or reduction", "barriers or reductions")
    return Skipped(
        f"rank {most} was seen to make {count_of(counts[most], *nouns)} and rank {fewest} {counts[fewest]:,}, and the "
        "run ended well: some were made in ways that the recorder does not see, or were never waited for"
    )


def _calls(run: Run, team: int, turn: int, carries_data: bool) -> list[dict[str, Any]]:
    return over_entries(run, lambda entries: entries.filter(team=team, turn=turn, carries_data=carries_data)).to_dicts()


def _differing(run: Run, disagreement: dict[str, Any], carries_data: bool) -> Finding:
    calls = _calls(run, disagreement["team"], disagreement["turn"], carries_data)
    way = next(way for way in _WAYS if disagreement[way])
    alike = defaultdict(list)
    for call in calls:
        alike[call[way]].append(call)
    usual, *_, odd = sides = sorted(alike.values(), key=len, reverse=True)
    shown = [side[0] for side in sides[:6]]
    table = {"": [name_ranks(call["rank"] for call in side) for side in sides[:6]]}
    table |= {
        label: [str(call[name]) for call in shown]
        for label, name in (("line", "site"), ("call", "op"), (way, way))
        if label != "op"
    }
    what = "one collective" if way == "op" else usual[0]["op"]
    later = len(disagreements(run, carries_data).filter(team=disagreement["team"])) - 1
    cause = unequal_lists(run, odd[0], usual[0]) if way == "dtype" else None
    if way == "op" or any(odd[0][name] != usual[0][name] for name in ("site", "step")):
        cause = out_of_step(run, odd[0], usual[0]["rank"])
    help = _WAYS[way][1] if carries_data or way != "shape" else "reduce a tensor that has one shape on every rank"
    notes = [cause.note] if cause else []
    if all(call["left"] == "exit" and not call["queued"] for call in calls):
        notes.append("the call raised nothing, so its output holds misread bytes")
    if later:
        notes.append(f"the ranks also disagree on {count_of(later, 'later collective')}")
    return Finding(
        f"ranks enter {what} with different {_WAYS[way][0]}: {odd[0][way]} on "
        f"{name_ranks(call['rank'] for call in odd)}, {usual[0][way]} on {name_ranks(call['rank'] for call in usual)}",
        ranks=[call["rank"] for side in sides[1:] for call in side],
        where=place_of_call(odd[0]),
        evidence=[Table(table, [len(shown) - 1])],
        notes=notes,
        kind=odd[0]["site"],
        help=cause.help if cause else help,
        follows=("uneven-steps",) if way == "op" or odd[0]["site"] != usual[0]["site"] else (),
    )


def _is_deadlock(run: Run, team: int) -> bool:
    """Whether all entered as many calls and none left its last. They were stuck before any of them was stopped."""
    last = over_entries(
        run, lambda entries: entries.filter(team=team).group_by("rank").agg(pl.col("left").last(), calls=pl.len())
    )
    return len(last) == len(groups(run).members[team]) and last["calls"].n_unique() == 1 and "exit" not in last["left"]


def _did_instead(doing: Doing) -> str:
    match doing.state:
        case "failed":
            return f"had failed with {doing.what} at {doing.site}"
        case "stuck":
            return f"had stood at {doing.site} for {doing.seconds} seconds or more"
        case "exited":
            return "ran to its end without it"
    return f"was {describe_doing(doing)}"


def _queued_instead(run: Run, call: dict[str, Any], rank: int) -> Doing | None:
    """Under NCCL a call returns at once, so a rank that stalls is in the one that it queued in this one's place."""
    if not long_stall(run, rank):
        return None
    earlier = len(entries_of(run, call["rank"]).filter(pl.col("collective") < call["collective"], team=call["team"]))
    own = entries_of(run, rank).filter(team=call["team"])[earlier:]
    if len(own) and own["queued"][0]:
        return Doing("in collective", own["site"][0], own["op"][0])
    return None


def _never_entered(run: Run, team: int, carries_data: bool) -> Outcome:
    counts = turn_counts(run, carries_data)[team]
    turn = min(counts.values())
    calls = _calls(run, team, turn, carries_data)
    absent, waiting = [rank for rank, count in counts.items() if count == turn], [call["rank"] for call in calls]
    timed_out = any("timeout" in each.signs for rank in waiting for each in failures_of(run, rank))
    gave_up = timed_out or any(call["left"] == "error" for call in calls)
    latest = over_entries(run, lambda entries: entries.group_by("rank").last())
    last = {call["rank"]: call for call in latest.to_dicts()}
    since = min(call["time"] for call in calls)
    places = defaultdict(list)
    for rank in absent:
        queued = _queued_instead(run, calls[0], rank)
        places[queued or doing_instead(run, rank, last.get(rank), since, gave_up)].append(rank)
    # On a GPU the call returns at once, and the wait shows later.
    stalled = any(each.time > since for rank in waiting for each in run.processes[rank].all(Stall)[-1:])
    hung = stalled and not any(run.processes[rank].ended for rank in waiting)
    if None in places or not (gave_up or hung):
        return Skipped(
            f"the trace of {name_ranks(places.get(None, absent))} ends before the collective at {calls[0]['site']}"
        )
    crashed = any(not gave_up_waiting(each) for rank in run.ranks for each in failures_of(run, rank))
    if gave_up and not timed_out and not _is_deadlock(run, team):
        crashed |= not all(process.ended for process in run.processes.values())
    (instead, ranks), *others = [(doing, own) for doing, own in places.items() if doing is not None]
    # Ranks wait at a barrier on purpose while one prepares data or saves.
    if instead.state == "stuck" and calls[0]["op"] == "barrier" and not gave_up and not has_failed(run):
        return Skipped(f"{name_ranks(waiting)} wait at the barrier at {calls[0]['site']}, and the run may yet go on")
    cause = None if instead.state in ("failed", "stuck") else out_of_step(run, calls[0], ranks[0])
    return Finding(
        f"{name_ranks(absent)} never entered the {calls[0]['op']} that {name_ranks(waiting)} waited in: "
        f"{'it' if len(absent) == 1 else f'rank {ranks[0]}'} {_did_instead(instead)}",
        "warning" if instead.state == "stuck" and not gave_up else "error",
        ranks=absent,
        where=place_of_call(calls[0]),
        notes=[
            *([cause.note] if cause else []),
            *(f"rank {own[0]} {_did_instead(doing)}" for doing, own in others[:4]),
            f"rank {ranks[0]} had been given {describe_batch(run, ranks[0])} last",
        ],
        kind=calls[0]["site"],
        help=cause.help if cause else SAME_ORDER,
        follows=("uneven-steps", "crash") if crashed else ("uneven-steps",),
    )

"""For `collective-mismatch`: why two ranks' calls fell out of step, from the order of the lines that made them."""

import re
from typing import Any, NamedTuple

import polars as pl

from ranktrace_analyzer.derived.ranks.collectives import entries_of
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run

Call = dict[str, Any]  # one rank's entry into a collective

SAME_ORDER = "make every rank call the same collectives in the same order, outside any branch on the rank"
_SAME_LENGTH = "give the list the same length on every rank, or join it into one tensor before it is gathered"


class Cause(NamedTuple):
    note: str
    help: str


def _follows_at_once(earlier: Call, later: Call) -> bool:
    return all(earlier[name] == later[name] for name in ("site", "step", "pass_id", "batch"))


def unequal_lists(run: Run, one: Call, other: Call) -> Cause | None:
    """Of a call with two dtypes. A metric gathers each of its lists entry by entry, with one entry for each batch."""
    longer, shorter = sorted((one, other), key=lambda call: -call["batch"])
    if longer["batch"] == shorter["batch"] or any(re.search(r"\b0\b", call["shape"] or "") for call in (one, other)):
        return None
    own = entries_of(run, longer["rank"]).filter(pl.col("collective") < longer["collective"], dtype=longer["dtype"])
    if not any(_follows_at_once(call, longer) for call in own.tail(1).to_dicts()):
        return None
    note = (
        f"this line gathers again and again with no batch in between, and rank {longer['rank']} had "
        f"{count_of(longer['batch'] + 1, 'batch')} where rank {shorter['rank']} had {shorter['batch'] + 1:,}: it is "
        "still sending a list that the other has finished"
    )
    return Cause(note, f"{_SAME_LENGTH}; for a metric, update it equally often on every rank")


def _parting(own: pl.DataFrame, other: pl.DataFrame) -> int:
    """The first turn at which two ranks' calls differ in their operation, step or line."""
    common = min(len(own), len(other))
    # Ranks may make one collective from two branches, so a line counts only if both ranks use it.
    shared = own["site"].filter(own["site"].is_in(other["site"].unique().implode())).unique().implode()
    one, two = own.head(common), other.head(common)
    on_other_lines = (one["site"] != two["site"]) & (one["site"].is_in(shared) | two["site"].is_in(shared))
    differs = on_other_lines | (one["op"] != two["op"]) | (one["step"] != two["step"])
    return int(differs.arg_true()[0]) if differs.any() else common


def _line(call: Call) -> str:
    return f"the {call['op']} at {call['site']}"


def _extra_call(calls: pl.DataFrame, at: int, rank: int) -> Cause:
    call = calls.row(at, named=True)
    if at and _follows_at_once(calls.row(at - 1, named=True), call):
        note = (
            f"rank {call['rank']} repeats {_line(call)} more often than rank {rank}, as a loop over a longer list would"
        )
        return Cause(note, _SAME_LENGTH)
    note = f"rank {rank} left out {_line(call)}, which rank {call['rank']} made in step {call['step']}"
    return Cause(
        note, "see which `if` or `continue` passes over it: every rank must make it, even with nothing to send"
    )


def out_of_step(run: Run, call: Call, rank: int) -> Cause | None:
    """Why `rank` did not join another's `call`. None where the lines do not show it."""
    own, other = (entries_of(run, each).filter(team=call["team"]) for each in (call["rank"], rank))
    at = _parting(own, other)
    if at == len(other):
        return _extra_call(own, at, rank) if at < len(own) else None
    if at == len(own):
        return None
    ours, theirs = own.row(at, named=True), other.row(at, named=True)
    # A rank that is in a later step has passed over a call.
    for calls, lacking, ahead, first in ((own, rank, theirs, ours), (other, call["rank"], ours, theirs)):
        if ahead["step"] > first["step"]:
            return _extra_call(calls, at, lacking)
    following = [calls["site"][at + 1 : at + 2].to_list() for calls in (own, other)]
    if following == [[theirs["site"]], [ours["site"]]]:
        return Cause(f"the ranks make {_line(ours)} and {_line(theirs)} in opposite orders", SAME_ORDER)
    for calls, lacking, first in ((own, rank, ours), (other, call["rank"], theirs)):
        if at and _follows_at_once(calls.row(at - 1, named=True), first):
            return _extra_call(calls, at, lacking)
    note = f"they part in step {ours['step']}: rank {call['rank']} made {_line(ours)}, and rank {rank} {_line(theirs)}"
    return Cause(note, SAME_ORDER)

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.ranks.collectives import (
    disagreements,
    gathers_and_broadcasts,
    groups,
    place_of_call,
    unmatched_teams,
)
from ranktrace_analyzer.derived.results.values import values
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule

_SLOTS_AT_ONCE = 2**22
_GARBLED = "make what is sent and received `.contiguous()`, and wait for an asynchronous call before touching either"
_SWAPPED = "the values are whole, but in other ranks' slots: see how the group numbers its ranks, and the output list"


@rule
def gather_corrupt(run: Run) -> Iterator[Outcome]:
    """A gather or broadcast delivered other values than were sent.

    ## What it checks

    Each slot of a gather's output, and each copy of a broadcast, must have the digest of what its sender put in. Slots
    must not share memory. Values are compared for the first calls of each group and line, throughout evaluation, and
    at intervals in training.

    ## Usual causes

    - The output list is `[torch.empty_like(x)] * n`, which is one tensor n times.
    - The tensor is a strided view, such as a column or a transpose, and the backend sends the memory under it.
    - The input is changed, or the output read, before an asynchronous call has been waited for.

    ## How to fix it

    Make one tensor a slot: `[torch.empty_like(x) for _ in range(n)]`. Call `.contiguous()` on what is sent and on what
    receives it.

    ## What it leaves alone

    Object gathers into `[None] * n`, disjoint views of one buffer, and the parameter gathers of FSDP and ZeRO.
    """
    calls = gathers_and_broadcasts(run)
    aliased = calls.filter("aliased")
    for _, own in aliased.group_by("site", maintain_order=True):
        first = own.row(0, named=True)
        yield Finding(
            f"the output slots of {first['op']} share memory, so the values of its {first['members']} ranks overwrite "
            "each other",
            ranks=own["rank"].unique().to_list(),
            where=place_of_call(first),
            notes=[f"this holds for {count_of(own.n_unique(['team', 'turn']), 'call')} from this line"],
            help="make one tensor a slot: `[torch.empty_like(x) for _ in range(n)]`, not `[torch.empty_like(x)] * n`",
        )
    if not len(calls):
        yield Inapplicable("the job made no gather or broadcast")
        return
    if run.unrecorded or unmatched_teams(run, True):
        why = "recorded" if run.unrecorded or run.window is None else "read"
        yield Skipped(f"some collectives were not {why}, so what was received cannot be paired with what was sent")
    if run.unrecorded:
        return
    if len(disagreements(run, True)):
        yield Skipped("the output of collectives that ranks entered differently was not compared")
    sound = calls.filter(~pl.col("team").is_in(unmatched_teams(run, True))).join(
        disagreements(run, True), ["team", "turn"], "anti"
    )
    receipts = _compare(run, sound).filter(pl.col("compared") > 0)
    corrupt = receipts.filter(pl.col("sender") >= 0, ~pl.col("aliased"))
    for _, own in corrupt.group_by("site", maintain_order=True):
        yield _corrupt(run, own)
    if not len(receipts):
        yield Skipped("no tensor was recorded both as it was sent and as it was received; objects are not compared")
    elif not len(corrupt) and not len(aliased):
        compared, total = (own.n_unique(["team", "turn"]) for own in (receipts, calls))
        which = count_of(compared, "gather or broadcast", "gathers and broadcasts")
        statement = f"every slot equals what its sender put in, in the {which} whose values were recorded"
        yield Verified(statement, None, compared, total, "observed" if compared == total else "sampled")


def _compare(run: Run, calls: pl.DataFrame) -> pl.DataFrame:
    """The calls that received values, with how many slots were `compared`, and the place of a wrong one's `sender`."""
    table = values(run)
    calls = calls.with_columns(one_sender=pl.col("op") == "broadcast")

    def with_values(kind: str) -> pl.DataFrame:
        own = table.of_kind(kind).select("rank", "start", "size", collective="owner")
        return calls.join(own, ["rank", "collective"])

    # What was sent is laid out flat, with a run of slots for each collective.
    sent = with_values("sent")
    width = pl.when("one_sender").then(1).otherwise("members").cast(pl.Int64).first()
    runs = sent.group_by("team", "turn").agg(width=width).with_columns(base=pl.col("width").cum_sum() - pl.col("width"))
    sent = sent.join(runs, ["team", "turn"])
    at = sent.select(pl.col("base") + pl.col("place") % pl.col("width")).to_series().to_numpy()
    total = int(runs["width"].sum())
    expected, known = np.zeros(total, np.uint64), np.zeros(total, bool)
    expected[at], known[at] = table.digests[sent["start"].to_numpy()], True

    got = with_values("received").join(runs, ["team", "turn"]).filter(pl.col("size") == pl.col("width")).sort("start")
    start, base, size = (got[name].to_numpy() for name in ("start", "base", "size"))
    compared, sender = np.zeros(len(got), np.int64), np.full(len(got), -1)
    step = max(1, _SLOTS_AT_ONCE // int(size.max(initial=1)))
    for part in (slice(first, first + step) for first in range(0, len(got), step)):
        firsts = np.cumsum(size[part]) - size[part]
        slot = np.arange(size[part].sum()) - np.repeat(firsts, size[part])
        source = np.repeat(base[part], size[part]) + slot
        wrong = known[source] & (expected[source] != table.joined(start[part], size[part]))
        compared[part] = np.add.reduceat(known[source], firsts, dtype=np.int64)
        sender[part] = np.maximum.reduceat(np.where(wrong, slot, -1), firsts)
    return got.with_columns(compared=pl.Series(compared), sender=pl.Series(sender))


def _holds_others_values(run: Run, receipt: dict[str, Any]) -> bool:
    """Whether a gather's slots hold exactly what was sent, in another order."""
    table = values(run)
    calls = (
        gathers_and_broadcasts(run)
        .filter(team=receipt["team"], turn=receipt["turn"])
        .select("rank", owner="collective")
    )
    sent = table.digests[table.of_kind("sent").join(calls, ["rank", "owner"])["start"].to_numpy()]
    return sorted(sent) == sorted(table.digests[receipt["start"] : receipt["start"] + receipt["size"]])


def _corrupt(run: Run, receipts: pl.DataFrame) -> Finding:
    first = receipts.sort("team", "turn", "rank").row(0, named=True)
    sender = first["root"] if first["one_sender"] else groups(run).members[first["team"]][first["sender"]]
    ranks = receipts["rank"].unique().to_list()
    return Finding(
        f"{first['op']} gave rank {first['rank']} other values than rank {sender} sent ({first['dtype']}, shape "
        f"{first['shape']})",
        ranks=ranks,
        where=place_of_call(first),
        notes=[
            f"{count_of(receipts.n_unique(['team', 'turn']), 'call')} from here gave {name_ranks(ranks)} wrong values"
        ],
        help=_SWAPPED if _holds_others_values(run, first) else _GARBLED,
    )

"""Compares two runs."""

import os
from collections.abc import Callable

import polars as pl

from ranktrace_analyzer.comparing.contents import compare_contents
from ranktrace_analyzer.comparing.curves import compare_curves
from ranktrace_analyzer.comparing.feed import Feed
from ranktrace_analyzer.comparing.joining import Join
from ranktrace_analyzer.comparing.profile import Profile, profile_of
from ranktrace_analyzer.comparing.reading import feeds_of
from ranktrace_analyzer.comparing.results import compare_results, pair_results
from ranktrace_analyzer.comparing.resuming import steps_missed
from ranktrace_analyzer.comparing.samples import compare_samples
from ranktrace_analyzer.comparing.settings import changes
from ranktrace_analyzer.comparing.timeline import SIDES, timeline_of
from ranktrace_analyzer.errors import EmptyTraceError
from ranktrace_analyzer.findings.differences import Compared, Difference
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.rendering.comparison import render_comparison
from ranktrace_analyzer.trace import Trace


class Comparison(Compared):
    """The result of comparing two runs. It prints as `ranktrace diff` does."""

    def __repr__(self) -> str:
        return render_comparison(self)


def _align_resumed(both: list[Profile], by_digest: bool, found: Compared) -> None:
    for side, (own, other) in zip(SIDES, (both, both[::-1])):
        if not own.is_restored or other.is_restored or "train" not in own.feeds.keys() & other.feeds.keys():
            continue
        if missed := steps_missed(own.feeds["train"], other.feeds["train"], by_digest):
            own.shift(missed)
            found.not_compared.append(
                f"whether {side} resumed at the right place: it counts its steps from 1, and its first was taken "
                f"for step {missed + 1}, which has the same samples; `check --after` tells"
            )


def _compare_endings(both: list[Profile], found: Compared) -> None:
    a, b = (each.failure for each in both)
    if a != b and ((a and b) or not any(each.stopped for each in both if not each.failure)):
        told = [f"fails with {own[0]} in step {own[1]}" if own else "ends with no exception" for own in (a, b)]
        step = min((own[1] for own in (a, b) if own and own[1] is not None), default=None)
        found.differences.append(Difference("ending", f"A {told[0]}, and B {told[1]}", step=step))
    elif a and b:
        found.same.append(f"both fail with {a[0]} in step {a[1]}")


def _compare_structures(name: str, both: list[Profile], found: Compared) -> None:
    a, b = (each.structures.get(name) for each in both)
    if a and b and (changed := changes(a, b)):
        rows = {"": list(SIDES)} | {each.name: [each.a or "absent", each.b or "absent"] for each in changed[:32]}
        message = f"{name} batches differ in {count_of(len(changed), 'field')}"
        found.differences.append(Difference("structure", message, name, where=f"{name} loader", evidence=[Table(rows)]))
    elif a and b:
        found.same.append(f"{name}: batches have the same fields and types")


def _join(feeds: list[Feed], by_digest: bool) -> Join | None:
    samples = [feed.samples for feed in feeds]
    if len(ids := [feed.ids for feed in feeds if feed.ids is not None]) == 2:
        return Join.of(ids, samples)
    has_contents = by_digest and all(feed.content.all() for feed in feeds)
    return Join.of([feed.content for feed in feeds], samples) if has_contents else None


def _compare_loader(name: str, both: list[Profile], by_digest: bool, has_result: bool, found: Compared) -> bool:
    """Whether any samples were joined."""
    resumed = len({each.first_step for each in both} - {None}) > 1
    feeds = [feed for each in both if (feed := each.feeds.get(name)) and len(feed.batches)]
    if len(feeds) < 2:
        lacks = int(bool(feeds) and feeds[0].run is both[0].run)
        if feeds and not (resumed or both[lacks].stopped or both[lacks].run.missing_ranks):
            found.differences.append(Difference("loaders", f"only {SIDES[1 - lacks]} gets {name} batches", name))
        else:
            found.not_compared.append(f"{name}: the trace of {SIDES[lacks]} holds no such batch")
        return False
    if any(each.run.missing_ranks for each in both):
        if both[0].run.world != both[1].run.world:
            found.not_compared.append(f"{name}: the world sizes differ, and a trace lacks some ranks")
            return False
        ranks = sorted({*both[0].run.ranks} & {*both[1].run.ranks})
        feeds = [feed.within(pl.col("rank").is_in(ranks)) for feed in feeds]
    if (line := timeline_of(feeds, [each.stopped for each in both], resumed, found)) is None:
        found.not_compared.append(f"{name}: the runs have no whole step or pass in common")
        return False
    if (join := _join(line.feeds, by_digest)) is None:
        found.not_compared.append(f"{name}: which samples were read, as they have no shared indices or digests")
    compare_samples(line, join, has_result, found)
    compare_contents(line, join, by_digest, found)
    return join is not None and bool(len(join.keys[0]))


def _compare(both: list[Profile], by_digest: bool, found: Compared) -> None:
    a, b = both
    found.settings = changes(a.settings, b.settings)
    for name in a.structures:
        _compare_structures(name, both, found)
    joined = []
    if a.run.gaps or b.run.gaps:
        found.not_compared.append("samples and results: in a trace with gaps, what is absent may have happened")
    else:
        a.feeds, b.feeds = feeds_of(a.run, by_digest), feeds_of(b.run, by_digest)
        _align_resumed(both, by_digest, found)
        pairs = [] if a.run.missing_ranks or b.run.missing_ranks else pair_results(a.finals, b.finals)
        if a.stopped or b.stopped:  # their last results are not the same ones
            pairs = [pair for pair in zip(a.finals, b.finals) if pairs and pair[0].site == pair[1].site]
        with_results = {own.loader for own, other in pairs if own.ids is not None and other.ids is not None}
        joined = [_compare_loader(name, both, by_digest, name in with_results, found) for name in a.feeds | b.feeds]
        compare_results(pairs, by_digest, found)
        if alone := len(a.finals) + len(b.finals) - 2 * len(pairs):
            found.not_compared.append(f"{count_of(alone, 'result')} that the other trace has no match for")
        elif not pairs and any(not feed.trains for feed in a.feeds.values()):
            found.not_compared.append("final results: none was seen; `ranktrace.results` names them")
    _compare_endings(both, found)
    compare_curves(both, by_digest and any(joined), found)
    if not any(joined):
        found.doubts.append("no sample could be compared")


def diff(
    a: Trace | str | os.PathLike[str],
    b: Trace | str | os.PathLike[str],
    *,
    on_step: Callable[[str], None] = lambda step: None,
) -> Comparison:
    """Compare two runs, each a trace folder, a bundle or an opened `Trace`. See docs/diff.md."""
    found, traces = Comparison(), []
    for side, given in zip(SIDES, (a, b)):
        try:
            traces.append(given if isinstance(given, Trace) else Trace(given))
        except EmptyTraceError as error:
            found.doubts.append(f"{side}: {error}")
    if found.doubts:
        return found
    by_digest = traces[0].run.shares_digests(traces[1].run)
    if not by_digest:
        found.not_compared.append(
            "the content of samples, ordinary tokens, large seeds and the values of results: their digests do not "
            "compare; that takes two trace folders whose recorders digest alike"
        )
    both = []
    for side, trace in zip(SIDES, traces):
        on_step(f"reading {side}")
        run = (trace if by_digest or trace.carried is not None else trace.redacted()).run
        found.doubts += [f"{side}: {doubt}" for doubt in run.doubts]
        if len(trace.attempts) > 1:
            found.not_compared.append(f"{side} has {len(trace.attempts)} attempts: all but the last that got batches")
        both.append(profile_of(run, by_digest))
    on_step("joining samples")
    _compare(both, by_digest, found)
    found.same, found.not_compared = list(dict.fromkeys(found.same)), list(dict.fromkeys(found.not_compared))
    found.differences.sort(key=lambda each: (each.aspect != "structure", each.step is None, each.step or 0))
    return found

"""For `role-order`: repeated turns that no tokens show, in failures, records and fetched samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import polars as pl

from ranktrace.format.events import Raised
from ranktrace_analyzer.derived.loaders.epochs import Loader, epoch_of_pass
from ranktrace_analyzer.derived.samples.deliveries import delivered, place_of
from ranktrace_analyzer.derived.samples.indices import fetched_indices
from ranktrace_analyzer.derived.tokens.conversations import first_repeat, has_sources, matching, roles_table
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import agree, count_of, name_ranks
from ranktrace_analyzer.reading.run import Run

ADVICE = "merge the repeated turns or drop the conversation, and check every record once before training"


def _listed(shown: list[str], total: int) -> str:
    return ", ".join([*shown, "..."] if total > len(shown) else shown)


def describe_repeat(names: str) -> tuple[str, Table]:
    at, spoken = first_repeat(names) or 0, names.split(",")
    roles = _listed(spoken[:12], len(spoken))
    return f"{roles}: turn {at} repeats {spoken[at]}", roles_table({"role": spoken}, at, f"{spoken[at]} again")


def _failing_conversation(failure: Raised) -> tuple[str, str | None] | None:
    """The roles and id of a faulty conversation among the locals of the innermost frame that has one."""
    for frame in reversed(failure.frames):
        for local in frame.locals.values():
            if isinstance(names := local.roles, str) and first_repeat(names):
                return names, local.id
    return None


def in_failed_fetches(run: Run) -> Iterator[Finding]:
    found = defaultdict(list)
    for event in run.all(Raised):
        if event.how == "fetch" and (held := _failing_conversation(event)):
            epoch = epoch_of_pass(run).get((event.rank, event.place[0]))
            # The innermost dataset's index is a root index if the batch asked for it.
            asked = fetched_indices(run, event.rank, event)
            sample = event.index if event.index in asked else asked[0] if len(asked) == 1 else -1
            found[epoch and epoch.loader].append((event, epoch, sample, *held))
    for loader, failures in found.items():
        event, epoch, sample, names, _ = failures[0]
        text, table = describe_repeat(names)
        samples = {each[2] for each in failures}
        fetching = f"sample {sample}" if sample >= 0 else f"batch {event.place[1]}"
        notes = ["the repeat is in this rank's own copy of the record, which other ranks cannot write to"]
        if len(samples) > 1:
            notes.append(f"{len(samples):,} samples failed with a repeated turn")
        yield Finding(
            f"rank {event.rank} failed while fetching {fetching}, whose roles are {text}",
            ranks=[each[0].rank for each in failures],
            dataset=loader.name if loader and loader.phase != "unused" else None,
            samples=list(samples),
            count=len(samples),
            where=place_of(run, epoch, event.rank, event.place[1]) if epoch else "",
            evidence=[table],
            notes=notes,
            help=ADVICE,
            follows=("role-overwritten",),
        )


def in_records(run: Run) -> Iterator[Outcome]:
    """Collections that were given to `ranktrace.records` or lay in a failing frame."""
    totals: Counter[tuple[int, str]] = Counter()
    parts = []
    for rank, chunk in run.chunks("records"):
        records = pl.DataFrame(chunk).drop_nulls(["name", "roles"]).with_columns(rank=rank)
        counts = records.group_by("name", maintain_order=True).len()
        totals.update({(rank, name): count for name, count in counts.iter_rows()})
        parts.append(matching(records, first_repeat, "roles"))
    for name in dict.fromkeys(name for _, name in totals):
        size = max(count for (_, each), count in totals.items() if each == name)
        total = count_of(size, "conversation")
        bad = pl.concat(parts).filter(name=name)
        if not len(bad):
            yield Verified(f"no turn repeats in the {total} of `{name}`", checked=size, of=size)
            continue
        own = bad.filter(rank=bad["rank"][0]).unique("index", maintain_order=True)
        text, table = describe_repeat(own["roles"][0])
        named = [id_ or f"index {index}" for id_, index in own.select("id", "index").head(20).iter_rows()]
        yield Finding(
            f"{len(own):,} of the {total} in `{name}` {agree(len(own), 'repeats', 'repeat')} a turn; "
            f"{named[0]} has {text}",
            ranks=bad["rank"].unique().to_list(),
            # Ranks may hold the list in different orders.
            samples=own["index"] if bad["index"].n_unique() == len(own) else [],
            count=len(own),
            evidence=[table],
            notes=[f"at fault: {_listed(named, len(own))}"] if len(own) > 1 else [],
            help=ADVICE,
        )


def in_failing_frames(run: Run) -> Iterator[Finding]:
    held = {event.rank: found for event in run.all(Raised) if (found := _failing_conversation(event))}
    if held:
        text, table = describe_repeat(next(iter(held.values()))[0])
        message = f"{name_ranks(held)} failed on a conversation whose roles are {text}"
        yield Finding(message, ranks=list(held), count=1, evidence=[table], help=ADVICE)


def _repeating(rows: pl.DataFrame) -> pl.DataFrame:
    return matching(rows.drop_nulls("roles"), first_repeat, "roles")


def in_samples(run: Run, loader: Loader) -> Iterator[Outcome]:
    """The conversations that a loader's dataset returned."""
    read, parts = 0, []
    for epoch in loader.epochs if has_sources(run) else ():
        rows = delivered(run, epoch)
        read += rows.total(pl.col("roles").is_not_null())
        if len(bad := rows.collect(_repeating, "rank", "batch", "sample", "roles")):
            parts.append((epoch, bad))
    if parts:
        bad = pl.concat(rows for _, rows in parts)
        rank, batch, sample, names = bad.row(0)
        count = bad["sample"].n_unique() if sample >= 0 else len(bad)
        text, table = describe_repeat(names)
        yield Finding(
            f"{count_of(count, 'sample')} {agree(count, 'repeats', 'repeat')} a turn; "
            f"{f'sample {sample}' if sample >= 0 else 'one'} has {text}",
            ranks=bad["rank"].unique().to_list(),
            dataset=loader.name,
            samples=bad["sample"],
            count=count,
            where=place_of(run, parts[0][0], rank, batch),
            evidence=[table],
            help=ADVICE,
            follows=("role-overwritten",),
        )
    elif read:
        total = sum(each.samples for epoch in loader.epochs for each in epoch.passes.values())
        yield Verified(f"no turn repeats in {count_of(read, 'fetched conversation')}", loader.name, read, total)

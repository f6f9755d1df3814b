"""For `dropped-samples`: those that were removed, replaced, lost to an exception, or never stepped on."""

from collections.abc import Iterator

import polars as pl

from ranktrace.format.events import Preflight, Raised, Unstepped
from ranktrace_analyzer.derived.loaders.epochs import Loader, loaders, pass_keys
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.loaders.steps import optimizer_steps
from ranktrace_analyzer.derived.ranks.failures import fatal_failures, has_failed
from ranktrace_analyzer.derived.samples.deliveries import delivered, deliveries, place_of
from ranktrace_analyzer.derived.samples.filters import filters, lineage
from ranktrace_analyzer.derived.samples.indices import fetched_indices
from ranktrace_analyzer.derived.samples.stored import all_samples
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped
from ranktrace_analyzer.findings.wording import count_of, name_numbers
from ranktrace_analyzer.reading.run import Run, derived


def filtered_rows(run: Run) -> Iterator[Finding]:
    for group in filters(run):
        event = group[0]
        count, library = event.before - event.after, event.library
        users = (each.name for each in loaders(run) if event.root in lineage(run, each))
        notes = [f"removed: {name_numbers('row', event.removed, 12)}"] if event.removed else []
        notes += [f"the filter's description: {event.description}"] if event.description else []
        rows, advice = f"{count:,} of {count_of(event.before, 'row')}", ""
        if event.by_map:
            message = f"a batched `map` in {library or 'the job'} left out {rows} as it tokenized them"
            advice = "see why it skips them: they may be over the length limit, or have roles that it does not expect"
        else:
            message = f"{library or 'the job'} filtered out {rows} before any loader"
            if library:
                advice = "see whether truncation left them nothing to train on, and if so raise `max_length`"
        yield Finding(
            message,
            severity="warning" if library or event.by_map else "note",
            ranks=[each.rank for each in group if each.rank >= 0],
            dataset=next(users, None),
            samples=event.removed,
            count=count,
            where=event.site,
            notes=notes,
            help=advice,
            root=event.root,
        )


@derived
def _looks_up_others(run: Run) -> bool:
    return all_samples(run).total(pl.col("other") > 0) > 0


def replaced_samples(run: Run, loader: Loader) -> Iterator[Finding]:
    """The dataset looked up another row for an index, and gave what it gives for that row."""
    for epoch in loader.epochs if run.has_values and _looks_up_others(run) else ():
        if not delivered(run, epoch).total(pl.col("other") > 0):
            continue
        frame = deliveries(run, epoch, "batch", "sample", "content", "other").filter(pl.col("content") != 0)
        frame = frame.with_columns(other=pl.col("other").fill_null(0).cast(pl.Int64) - 1)
        genuine = frame.filter(other=-1).select("content", other="sample")
        if len(replaced := frame.join(genuine, ["other", "content"], "semi", maintain_order="left")):
            rank, batch, sample, _, other = replaced.row(0)
            count, total = replaced["sample"].n_unique(), count_of(frame["sample"].n_unique(), "sample")
            yield Finding(
                f"the dataset hands out another row in the place of {count:,} of {total} in {epoch.label}",
                severity="warning",
                ranks=replaced["rank"].unique().to_list(),
                dataset=loader.name,
                samples=replaced["sample"],
                where=place_of(run, epoch, rank, batch),
                notes=[f"in {epoch.label}, sample {other} comes in the place of sample {sample}"],
                help="see why `__getitem__` turns them down, often for their length, and mend or drop them beforehand",
            )
            return


def _has_stepped(run: Run) -> bool:
    return any(each.steps for each in passes(run).values()) or optimizer_steps(run) > 0


def unapplied_batches(run: Run, loader: Loader) -> Iterator[Outcome]:
    looks = run.all(Unstepped)
    if loader.phase != "train" or _has_stepped(run) or not all(look.unchanged for look in looks):
        return
    # Until a run has ended well, its first step may be yet to come.
    if run.doubts or has_failed(run) or run.all(Preflight):
        return
    backwards = sum(each.backwards for epoch in loader.epochs for each in epoch.passes.values())
    if backwards and not looks:
        # FSDP and ZeRO-3 free the weights between their uses, and with no optimizer only a move is recorded.
        reason = f"no optimizer step followed the {loader.name} backward passes, and no weight was seen to move"
        yield Skipped(reason, loader.name)
    elif backwards:
        yield Finding(
            f"the job made {count_of(backwards, 'backward pass')} and no optimizer step, so no sample was learnt from",
            severity="warning",
            ranks=[look.rank for look in looks],
            dataset=loader.name,
            count=0,
            where=f"{loader.site}, {loader.name} loader",
            notes=[f"the weights that were looked at had not moved by backward pass {looks[-1].backwards:,} of a rank"],
            help="call `step()` on the optimizer or the engine, and see that the accumulation count is ever reached",
        )


def skipped_batches(run: Run, loader: Loader) -> Iterator[Finding]:
    own = pass_keys(loader)
    fatal = [failure.fetch for failure in fatal_failures(run)]
    caught = [
        event
        for event in run.all(Raised)
        if event.how == "fetch" and (event.rank, event.place[0]) in own and event not in fatal
    ]
    # A trace that stops at the exception does not show that the job went on.
    if caught := [event for event in caught if run.processes[event.rank].ended]:
        yield Finding(
            f"{count_of(len(caught), 'batch')} raised {caught[0].type or 'an exception'} and the job went on",
            severity="note",
            ranks=[event.rank for event in caught],
            dataset=loader.name,
            samples=[sample for event in caught for sample in fetched_indices(run, event.rank, event)],
            where=f"{loader.site}, {loader.name} loader",
        )

"""A run at a glance."""

from collections.abc import Iterator

import polars as pl

from ranktrace.format.events import Model
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.checking.restarts import restart_facts
from ranktrace_analyzer.checking.seen import blind_spots, describe_ranks
from ranktrace_analyzer.derived.loaders.epochs import Loader, loaders
from ranktrace_analyzer.derived.loaders.steps import batches_of
from ranktrace_analyzer.derived.loaders.structures import describe, structures_of
from ranktrace_analyzer.derived.ranks.failures import exit_status, fatal_failures
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.derived.tokens.summary import token_summary
from ranktrace_analyzer.findings.pictures import TokenSummary
from ranktrace_analyzer.findings.wording import count_of, name_ranks, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.reading.window_steps import stops_early
from ranktrace_analyzer.showing.funnel import funnel, stages_before
from ranktrace_analyzer.showing.supply import source_facts, wait_facts

Facts = Iterator[tuple[str, str]]
_SHOWN_EPOCHS, _SHOWN_LOADERS = 5, 20


def _ending(run: Run) -> str:
    if stops_early(run.window):
        return "after these steps"
    if failures := fatal_failures(run):
        return f"{failures[0].origin.type} at {failures[0].line}"
    if status := exit_status(run):
        return f"exit status {status}"
    return "finished" if all(process.ended for process in run.processes.values()) else "not recorded"


def _run_facts(run: Run) -> Facts:
    yield "ranks", describe_ranks(run)
    if models := dict.fromkeys(event.kind for event in run.processes[run.ranks[0]].all(Model)):
        yield "model", ", ".join(list(models)[:4])
    yield "libraries", ", ".join(f"{name} {version}".strip() for name, version in run.info.versions.items())
    yield "end", _ending(run)
    yield from (("incomplete", doubt) for doubt in (*run.doubts, *blind_spots(run)))


def _epoch_facts(run: Run, loader: Loader) -> Facts:
    batches = batches_of(run, loader).filter(pl.col("step") != NO_STEP)
    for epoch in loader.epochs[:_SHOWN_EPOCHS]:
        members, tally = epoch.passes.values(), tally_of(run, epoch)
        parts = [count_of(sum(each.batches for each in members), "batch")]
        parts.append(count_of(len(deliveries(run, epoch, "batch")), "delivery", "deliveries"))
        if epoch.phase == "train" and len(steps := batches.filter(epoch=epoch.number, rank=epoch.first.rank)["step"]):
            parts.append(f"steps {steps.min()!r}-{steps.max()!r}")
        if tally and tally.length:
            read = tally.length - tally.missing
            parts.append(f"covers {read:,} of {count_of(tally.length, 'sample')} ({percent(read, tally.length)})")
            if repeats := tally.within + (tally.across if tally.relation == "shared" else 0):
                parts.append(count_of(repeats, "repeat"))
        if not epoch.finished:
            parts.append("not finished" if run.window is None else "not whole in these steps")
        yield epoch.label, ", ".join(parts)
    if len(loader.epochs) > _SHOWN_EPOCHS:
        yield "...", f"{len(loader.epochs) - _SHOWN_EPOCHS:,} more"


def _token_facts(summary: TokenSummary) -> Facts:
    yield "labels", summary.convention
    trained = "" if summary.trained is None else f", {percent(summary.trained, summary.tokens)} trained"
    yield "tokens", f"{summary.tokens:,} in {count_of(summary.rows, 'row')}{trained}"
    for role, (tokens, targets) in summary.roles.items():
        trained = "" if summary.trained is None else f", {percent(targets, tokens)} trained"
        yield f"  {role}", f"{percent(tokens, summary.tokens)} of tokens{trained}"
    yield "padding", f"{percent(summary.padding, summary.tokens + summary.padding)} of positions"
    yield "longest row", count_of(summary.longest, "token")
    if summary.rows_at_cap is not None:
        yield "truncation", f"{count_of(summary.rows_at_cap, 'row')} cut at that length"
    if summary.pack_fill is not None:
        yield "packs", f"{percent(summary.pack_fill, 1)} full, with {count_of(summary.segments, 'segment')}"


def _loader_facts(run: Run, loader: Loader) -> Facts:
    info = loader.first.info
    roots = (" over " if info.roots[0].wraps else " + ").join(root.kind for root in info.roots[:4])
    size = "a stream" if info.length is None else count_of(info.length, "sample")
    yield "dataset", f"{roots}, {size}"
    if any(root.processed for root in info.roots):
        yield "indices", "those of the processed data: its rows were not made one for one from yours"
    settings = [f"batch size {info.batch_size}"] if info.batch_size else []
    settings.append(count_of(info.workers, "worker"))
    yield "sampler", ", ".join([" over ".join(layer.kind for layer in info.chain) or "none", *settings])
    if uses := structures_of(run, loader):
        yield "batch", describe(uses[0].structure, uses[0].shapes, with_types=True)
    yield from _epoch_facts(run, loader)
    yield from source_facts(run, loader)
    yield from wait_facts(run, loader)
    if summary := token_summary(run, loader):
        yield from _token_facts(summary)


def overview(run: Run) -> dict[str, list[tuple[str, str]]]:
    """Labelled facts under headings."""
    sections = {"run": list(_run_facts(run))}
    if run.window is None and (restarts := list(restart_facts(run))):
        sections["across restarts"] = restarts
    for loader in loaders(run)[:_SHOWN_LOADERS]:
        heading = f"{loader.name} loader, made at {loader.site}, on {name_ranks(loader.epochs[0].ranks)}"
        sections[heading] = list(_loader_facts(run, loader))
        if loader.phase != "unused" and stages_before(run, loader):
            stages = funnel(run, loader)
            sections[f"{loader.name} loader, from file to batch"] = [(each.label, each.words) for each in stages]
    if len(loaders(run)) > _SHOWN_LOADERS:
        sections[f"and {count_of(len(loaders(run)) - _SHOWN_LOADERS, 'more loader')}"] = []
    return sections

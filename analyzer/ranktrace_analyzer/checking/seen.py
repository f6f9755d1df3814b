"""What a trace shows of a run, in a few lines, and the training that it does not show."""

from collections.abc import Iterator, Sequence

from ranktrace.format.events import PassBegan, Preflight, ReadingLimit, TokenCap
from ranktrace_analyzer.checking.restarts import summary_of_restarts
from ranktrace_analyzer.derived.loaders.epochs import Loader, events_of, loaders, training_loaders, used_loaders
from ranktrace_analyzer.derived.loaders.layout import known_layout
from ranktrace_analyzer.derived.loaders.steps import steps_taken, unseen_steps
from ranktrace_analyzer.derived.ranks.failures import has_failed
from ranktrace_analyzer.derived.samples.tally import tally_of
from ranktrace_analyzer.derived.tokens.unread import unread_tokens
from ranktrace_analyzer.findings.wording import count_of, some_of
from ranktrace_analyzer.reading.run import Run

_SHOWN_LOADERS = 2


def describe_ranks(run: Run) -> str:
    """`4 ranks (2 data-parallel replicas, from the device mesh)`."""
    ranks = count_of(run.world, "rank")
    if run.missing_ranks:
        ranks = f"{len(run.ranks):,} of {ranks}"
    if run.world == 1:
        return ranks
    if layout := known_layout(run):
        return f"{ranks} ({count_of(layout.replicas, 'data-parallel replica')}, from {layout.source})"
    return f"{ranks} (no mesh or DDP group shows their layout)"


def _describe_loader(run: Run, loader: Loader) -> str:
    passes = count_of(len(loader.epochs), "epoch" if loader.phase == "train" else "pass")
    tallies = [tally for epoch in loader.epochs if (tally := tally_of(run, epoch)) and tally.length]
    if not tallies:
        delivered = sum(each.samples for epoch in loader.epochs for each in epoch.passes.values())
        return f"{loader.name} loader at {loader.site}: {count_of(delivered, 'delivery', 'deliveries')} in {passes}"
    fullest = min(tallies, key=lambda tally: tally.missing)
    samples = some_of(fullest.length - fullest.missing, count_of(fullest.length, "sample"), fullest.length)
    if len(loader.epochs) > 1:
        is_even = len(tallies) == len(loader.epochs) and all(tally.missing == fullest.missing for tally in tallies)
        passes = f"{'each' if is_even else 'the fullest'} of {passes}"
        # Datasets of one size may be one set that was built again, or shards of a larger one.
        datasets = {epoch.first.roots for epoch in loader.epochs if epoch.first.rank == loader.first.rank}
        if len(datasets) > 1:
            passes += f", over {len(datasets):,} datasets"
    return f"{loader.name} loader at {loader.site}: {samples} in {passes}"


def what_was_seen(runs: Sequence[Run]) -> list[str]:
    """Of the last attempt that read a loader."""
    run = next((run for run in reversed(runs) if run.all(PassBegan)), runs[-1])
    facts = [describe_ranks(run)]
    if steps := steps_taken(run):
        facts.append(count_of(steps, "step"))
    used = sorted(used_loaders(run), key=lambda loader: loader.phase != "train")
    if len(used) > _SHOWN_LOADERS:
        facts.append(count_of(len(used), "loader"))
    lead = f"attempt {runs.index(run) + 1} of {len(runs)}: " if len(runs) > 1 else ""
    described = (_describe_loader(run, loader) for loader in used[:_SHOWN_LOADERS])
    return [lead + ", ".join(facts), *described, *summary_of_restarts(run)]


def preflight_remarks(run: Run) -> Iterator[str]:
    if not (stops := run.all(Preflight)):
        return
    parts = [
        f"Preflight stopped the training after {count_of(stops[0].steps, 'step')}; no model saw the later batches."
    ]
    for loader in loaders(run):
        if limits := events_of(run, loader, ReadingLimit):
            limit = count_of(limits[0].batches, "batch")
            parts.append(f"It read the {loader.name} loader only up to its limit of {limit} a rank (--max-batches).")
        elif loader.phase == "unused" and loader.first.info.phase == "preflight":
            parts.append(f"The loader at {loader.site} shuffles and was never trained on, so it was not checked.")
    yield " ".join(parts)


def _unread_by_preflight(run: Run) -> bool:
    """Whether it found no way to read on in the training data."""
    if not run.all(Preflight) or has_failed(run):
        return False
    for loader in training_loaders(run):
        has_end = any(each.finished for epoch in loader.epochs for each in epoch.passes.values())
        if not has_end and not events_of(run, loader, ReadingLimit):
            return True
    return False


def blind_spots(run: Run) -> Iterator[str]:
    """Finding nothing does not make a run clean if its model trained on what the trace does not hold."""
    if unseen := unseen_steps(run):
        yield (
            f"the model trained for {count_of(unseen, 'step')} or more on batches that no loader was seen to deliver; "
            "feed it from a DataLoader"
        )
    for loader in training_loaders(run):
        if skipped := unread_tokens(run, loader):
            yield str(skipped)
    if _unread_by_preflight(run):
        yield "preflight saw only the first steps: they took their batches from no loader that it could read on"
    if caps := run.all(TokenCap):
        first = min((each.step for each in caps if each.step is not None), default=None)
        which = "later tokens" if first is None else f"tokens from step {first:,} on"
        yield (
            f"token storage reached its cap, so {which} were not read, though ids were; record with a larger "
            "--max-size or --token-cap"
        )

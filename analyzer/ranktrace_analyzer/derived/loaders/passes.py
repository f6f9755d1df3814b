"""Each rank's passes over its loaders: how far each got, and whether it trained."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from ranktrace.format.events import Model, PassBegan, PassEnded, Raised, SamplerLayer
from ranktrace.format.tables import NO_STEP
from ranktrace_analyzer.reading.run import Run, derived

Phase = Literal["train", "evaluate", "unused"]


@dataclass(eq=False)
class Pass:
    rank: int
    id: int
    info: PassBegan
    batches: int = 0
    samples: int = 0
    largest_batch: int = 0  # in samples
    failed_batches: int = 0  # fetches that raised
    finished: bool = False  # it ran to its end, and the trace holds all of it
    phase: Phase = "unused"
    first_step: int = 0
    last_step: int = 0
    calls: int = 0
    called: int = 0  # batches that reached a model
    learning: int = 0  # of those, the ones that it got with gradients on
    backwards: int = 0  # passes that followed its batches
    steps: int = 0  # likewise, of an optimizer
    joined: bool = False
    synced: bool = False  # a model that it reached shares gradients with other ranks
    models: frozenset[int] = frozenset()  # `model` events of its rank, without wrappers such as DDP

    def setting(self, *names: str) -> Any:
        """The first of these settings that a sampler claims, outermost first."""
        layers = (layer.settings for layer in self.info.chain)
        return next((settings[name] for settings in layers for name in names if name in settings), None)

    def layer(self, *kinds: str) -> SamplerLayer | None:
        """The outermost sampler that is of one of these classes."""
        return next((layer for layer in self.info.chain if {layer.kind, *layer.bases} & {*kinds}), None)

    @functools.cached_property
    def roots(self) -> tuple[tuple[str, int | None, int], ...]:
        """The datasets whose indices name its samples. Ranks that build the same datasets agree on these."""
        return tuple((root.kind, root.length, root.ordinal) for root in self.info.roots)

    @property
    def shuffles(self) -> bool:
        """Whether shuffling was asked for."""
        if (claimed := self.setting("shuffle")) is not None and (claimed or self.layer("DistributedSampler")):
            return bool(claimed)
        names = (name for layer in self.info.chain for name in (layer.kind, *layer.bases))
        # A stream that is called random may only make up its data.
        return any("Shuffl" in name or ("Random" in name and not self.info.stream) for name in names)


def _batch_summaries(batches: pl.DataFrame) -> pl.DataFrame:
    return batches.group_by("rank", "pass_id").agg(
        pl.len(),
        first=pl.col("step").filter(pl.col("step") != NO_STEP).min().fill_null(0),
        last=pl.col("step").max().clip(0),
        largest=pl.col("samples").max(),
        samples=pl.col("samples").cast(pl.Int64).sum(),
    )


def _update_summaries(updates: pl.DataFrame) -> pl.DataFrame:
    return updates.group_by("rank", "pass_id").agg((pl.col("kind") == "backward").sum(), pl.len())


def _call_summaries(calls: pl.DataFrame) -> pl.DataFrame:
    batch = pl.col("batch")
    return calls.group_by("rank", "pass_id").agg(
        calls=pl.len(),
        called=batch.n_unique(),
        with_grad=batch.filter(pl.col("grad")).n_unique(),
        learning=batch.filter(pl.col("grad") & pl.col("training")).n_unique(),
        joined=pl.col("joined").any(),
        models=pl.col("model").unique(),
    )


def _lacks_backward(each: Pass) -> bool:
    """A job may evaluate with gradients on, and merely leave out `backward`.

    One batch proves nothing: its step may have crashed, or shared its backward pass with another loader's batch.
    """
    has_learnt = each.backwards or each.steps or each.last_step > each.first_step
    return not has_learnt and each.called > 1


def _phase(each: Pass, rank_learns: bool) -> Phase:
    if each.info.phase == "preflight":  # no model showed what it is for; one that shuffles may be for a later stage
        return "unused" if each.shuffles else "evaluate"
    if each.info.phase == "evaluate" or (rank_learns and each.called and _lacks_backward(each)):
        return "evaluate"
    if each.called:
        # By majority: a call on what was computed from a batch is credited to the latest, perhaps another loader's.
        return "train" if 2 * each.learning > each.called else "evaluate"
    # A window says `stepped` of a pass that goes on outside it.
    return "train" if each.last_step > each.first_step or each.info.phase == "stepped" else "unused"


@derived
def passes(run: Run) -> dict[tuple[int, int], Pass]:
    """By rank and pass id, in the order in which each rank began them."""
    found = {(event.rank, event.id): Pass(event.rank, event.id, event) for event in run.all(PassBegan)}
    found = dict(sorted(found.items()))
    counts = run.collect(_batch_summaries, "batches", "pass_id", "step", "samples")
    for rank, pass_id, batches, first, last, largest, samples in counts.iter_rows():
        if each := found.get((rank, pass_id)):
            each.batches, each.first_step, each.last_step = batches, first, last
            each.largest_batch, each.samples = largest, samples
    for rank, pass_id, backwards, total in run.collect(_update_summaries, "updates", "pass_id", "kind").iter_rows():
        if each := found.get((rank, pass_id)):
            each.backwards, each.steps = backwards, total - backwards
    inner = {(event.rank, event.id): event.id if event.inner is None else event.inner for event in run.all(Model)}
    synced = {(event.rank, event.id) for event in run.all(Model) if event.synced}
    counts = run.collect(_call_summaries, "calls", "pass_id", "batch", "model", "grad", "training", "joined")
    for rank, pass_id, calls, called, with_grad, learning, joined, models in counts.iter_rows():
        if each := found.get((rank, pass_id)):
            # A model may be fine-tuned in eval mode, to keep dropout off.
            has_stepped = each.last_step > each.first_step or (run.window is not None and each.steps > 0)
            each.learning = with_grad if has_stepped else learning
            each.calls, each.called, each.joined = calls, called, joined
            each.models = frozenset(inner.get((rank, model), model) for model in models)
            each.synced = any((rank, model) in synced for model in models)
    for event in run.all(Raised):
        if event.how == "fetch" and (each := found.get((event.rank, event.place[0]))):
            each.failed_batches += 1
    for end in run.all(PassEnded):
        if each := found.get((end.rank, end.id)):
            each.finished = end.batches == each.batches + each.failed_batches and not run.unrecorded
    learners = {each.rank for each in found.values() if each.backwards}
    if run.window is not None:  # their backward passes may lie outside it
        learners |= {rank for rank, process in run.processes.items() if process.table_sizes.get("updates")}
    for each in found.values():
        each.phase = _phase(each, each.rank in learners)
    if not any(each.phase != "unused" for each in found.values()):
        meant = [each for each in found.values() if not _is_glance(each)] or list(found.values())
        _guess_phases([each for each in meant if each.batches])
    return found


def _is_glance(each: Pass) -> bool:
    """A job may look at one batch of a loader, to learn a shape."""
    return each.batches <= 1 and not each.finished and not each.shuffles


def _guess_phases(delivering: list[Pass]) -> None:
    """With no model in the run, as in a test of a data pipeline, the shuffled loaders or else the first would train."""
    loaders = {(each.rank, each.info.loader) for each in delivering if each.shuffles}
    if not loaders:
        loaders = set({each.rank: each.info.loader for each in reversed(delivering)}.items())
    for each in delivering:
        each.phase = "train" if (each.rank, each.info.loader) in loaders else "evaluate"

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from ranktrace.format.events import StateLoaded
from ranktrace_analyzer.derived.loaders.epochs import Epoch, training_loaders
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.loaders.samplers import sampling_of
from ranktrace_analyzer.derived.samples.history import chain_of, kept_deliveries
from ranktrace_analyzer.derived.samples.identity import BY_INDEX, across_epochs, doubt_about, keyed
from ranktrace_analyzer.derived.samples.orders import same_order
from ranktrace_analyzer.derived.samples.resumes import Checkpoint, find_resumes, thrown_away
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.samples.tables import SHOWN_SAMPLES, sample_names, unmatchable


class _Sizes(NamedTuple):
    """Distinct samples, and the deliveries after the resume."""

    before: int
    after: int
    again: int
    deliveries: int


def _advice(run: Run) -> str:
    if any(restore.loader for restore in run.all(StateLoaded)):
        return "save the loader's state at the same step as the model, and load it into a loader that is built alike"
    return "save the loader's place with the model, and on a resume restore the epoch and skip exactly the used batches"


def _after_whole_epoch(run: Run, epoch: Epoch, checkpoint: Checkpoint) -> Outcome:
    name, earlier = epoch.loader.name, checkpoint.epoch.loader.epochs[: checkpoint.epoch.number]
    if thrown_away(run, epoch.first) or _skipped_batches(epoch.first):
        return Skipped("the checkpoint ends an epoch and the resume passes over batches, as from another one", name)
    orders = [same_order(checkpoint.run, each, run, epoch) for each in earlier]
    if epoch.first.shuffles and True in orders:
        message = (
            f"after the resume, training repeats the order of {earlier[orders.index(True)].label} before the checkpoint"
        )
        return Finding(message, "warning", help="restore the epoch number, and pass it to `set_epoch`")
    if epoch.first.shuffles and None in orders:
        return Skipped("the resumed epoch's order cannot be told from those before the checkpoint", name)
    statement = f"the checkpoint ends {checkpoint.epoch.label}, and the resume began an epoch at its first batch"
    return Verified(statement, name, len(earlier), len(earlier))


def _skipped_batches(each: Pass) -> int:
    return each.info.skipped or each.setting("skip_batches") or 0


def _replays(run: Run, epoch: Epoch, checkpoint: Checkpoint, by_index: bool, sizes: _Sizes) -> bool:
    sampling = sampling_of(run, epoch)
    if sampling.replaces or sampling.repeats:
        return not thrown_away(run, epoch.first) and bool(same_order(checkpoint.run, checkpoint.epoch, run, epoch))
    if not by_index:  # a stream has duplicates of its own
        return sizes.again >= max(2, min(sizes.before, sizes.after) / 2)
    padding = sampling.padding_budget if epoch.first.finished else 0
    is_all_again = sizes.again == sizes.before > 0 and sizes.deliveries > padding + sizes.before
    return sizes.again > padding or is_all_again


def _lost(run: Run, epoch: Epoch, checkpoint: Checkpoint, by_index: bool, sizes: _Sizes) -> int:
    """How many samples the resume passed over that had not been trained on, as far as that shows."""
    sampling, saved, resumed = sampling_of(run, epoch), checkpoint.epoch.first, epoch.first
    chain = chain_of(checkpoint)
    opening = sampling_of(chain[0].run, chain[0].epoch)
    has_start = not _skipped_batches(chain[0].epoch.first) and not (opening.resumed and opening.custom)
    is_whole = epoch.finished and has_start and not any(each.run.doubts for each in chain)
    if is_whole and by_index and not (sampling.replaces or sampling.repeats or sampling.subsamples):
        lost = (epoch.length or 0) - sizes.before - sizes.after + sizes.again
        return lost if lost > sampling.drop_budget else 0
    # A loader that restored its own state may count the batches that it replayed to itself twice.
    if not _is_shaped_alike(epoch, checkpoint) or any(restore.loader for restore in run.all(StateLoaded)):
        return 0
    extra = thrown_away(run, resumed) + _skipped_batches(resumed) - checkpoint.batches - _skipped_batches(saved)
    return extra * len(epoch.ranks) * resumed.largest_batch


def _is_shaped_alike(epoch: Epoch, checkpoint: Checkpoint) -> bool:
    shapes = {(len(each.ranks), each.first.info.batch_size) for each in (epoch, checkpoint.epoch)}
    return len(shapes) == 1


def _judge(run: Run, epoch: Epoch, checkpoint: Checkpoint) -> Outcome:
    # Only a model's call tells the batches that are trained on from those that a resume reads and throws away.
    if checkpoint.epoch.first.calls and not epoch.first.calls and not epoch.first.backwards:
        return Skipped("no model was seen to take a batch after the resume", epoch.loader.name)
    if checkpoint.ends_epoch:
        return _after_whole_epoch(run, epoch, checkpoint)
    name, identity = epoch.loader.name, across_epochs(run, epoch, checkpoint.run)
    if identity is None:
        reason = "the resumed samples have no indices, and the two runs' contents do not compare"
        return Skipped(reason, name, "check the two trace folders")
    columns, unused = ("batch", "sample", "content"), thrown_away(run, epoch.first)
    before = kept_deliveries(chain_of(checkpoint), identity, *columns)
    resumed = keyed(run, epoch, identity, *columns)
    after = resumed.filter(pl.col("batch") >= unused)
    seen = before["key"].unique()
    again = after.filter(pl.col("key").is_in(seen.implode()), pl.col("key") != 0).unique("key")
    sizes, by_index = _Sizes(len(seen), after["key"].n_unique(), len(again), len(after)), identity is BY_INDEX
    place = f"the checkpoint ({count_of(checkpoint.batches, 'batch')} into {checkpoint.epoch.label})"
    if _replays(run, epoch, checkpoint, by_index, sizes):
        letters: dict[int, str] = {}
        frames, rank = {"before the checkpoint": before, "after the resume": after}, epoch.first.rank
        rows = {
            label: sample_names(own.filter(rank=rank).head(SHOWN_SAMPLES), letters) for label, own in frames.items()
        }
        return Finding(
            f"after the resume, {count_of(len(again), 'sample')} from before {place} are trained on again",
            samples=again["sample"],
            count=len(again),
            evidence=[Table(rows, caption=f"(rank {rank})")],
            help=_advice(run),
        )
    if (lost := _lost(run, epoch, checkpoint, by_index, sizes)) > 0:
        done = checkpoint.batches + _skipped_batches(checkpoint.epoch.first)
        skipped = resumed.filter(pl.col("batch").is_between(done, unused, "left"))["sample"]
        message = f"the resume skips {count_of(lost, 'sample')} that were not trained on before {place}"
        samples = skipped if _is_shaped_alike(epoch, checkpoint) else skipped.clear()
        return Finding(message, samples=samples, count=lost, help=_advice(run))
    if doubt := doubt_about(run, epoch, identity):
        return unmatchable(run, epoch.loader, doubt)
    repeated = f"{len(again):,}" if len(again) and by_index else "none"
    if not by_index:
        repeated = "under half"
    statement = (
        f"the resume did not start over from {place}: {repeated} of its {count_of(len(seen), 'sample')} came again"
    )
    return Verified(statement, name, len(after), len(after))


def _judge_allowing_for_a_guess(run: Run, epoch: Epoch, checkpoint: Checkpoint) -> Outcome:
    outcome = _judge(run, epoch, checkpoint)
    if isinstance(outcome, Finding) and checkpoint.is_guessed and checkpoint.batches > 1:
        one_less = dataclasses.replace(checkpoint, batches=checkpoint.batches - 1)
        if not isinstance(_judge(run, epoch, one_less), Finding):
            reason = "the resume is one batch off, or else the loop reads one ahead: no model was seen to take a batch"
            return Skipped(reason, epoch.loader.name)
    return outcome


@rule
def resume_replay(run: Run) -> Iterator[Outcome]:
    """After a resume, training repeats or skips samples.

    ## What it checks

    When training state is loaded, the epoch must go on from the checkpoint. The checkpoint may lie in the same
    process, in an earlier attempt or run in the same folder, or in the trace named by `check --after`. An epoch that
    was resumed several times is judged as one.

    ## Usual causes

    - The model and optimizer are restored, and the loader is not.
    - The batches to skip are counted in optimizer steps, or with another batch size or number of ranks.
    - The epoch number is lost, so the sampler shuffles as it did at the start.

    ## How to fix it

    Save and load the loader's state with `StatefulDataLoader`, or call `set_epoch` and skip the batches already used.

    ## What it leaves alone

    Steps that ran after the checkpoint and are redone; batches that are read and thrown away; weights alone, loaded
    from a training that went on to its end.
    """
    resumes = find_resumes(run)
    for epoch, candidates in resumes:
        outcomes = [_judge_allowing_for_a_guess(run, epoch, checkpoint) for checkpoint in reversed(candidates)]
        # One checkpoint that fits is enough.
        outcome = next((each for each in outcomes if not isinstance(each, Finding)), outcomes[0] if outcomes else None)
        if isinstance(outcome, Finding) and run.has_lost_steps:  # they look like samples that were skipped
            outcome = Skipped("the recording has gaps", epoch.loader.name)
        if isinstance(outcome, Finding):
            outcome.ranks, outcome.dataset, outcome.where = epoch.ranks, epoch.loader.name, epoch.where
        if outcome is None and run.window is not None:
            outcome = Skipped("the training before the resume is not all in these steps", epoch.loader.name)
        reason = "state was loaded that this trace did not save"
        yield outcome or Skipped(reason, epoch.loader.name, "if it is a resume, name the earlier trace with --after")
    resumed = {epoch.loader for epoch, _ in resumes}
    for loader in training_loaders(run):
        if loader not in resumed:
            yield Inapplicable("no resume was seen", loader.name)

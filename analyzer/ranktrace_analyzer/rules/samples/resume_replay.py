from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Epoch
from ranktrace_analyzer.derived.loaders.samplers import claims_of
from ranktrace_analyzer.derived.samples.deliveries import deliveries
from ranktrace_analyzer.derived.samples.orders import identity_column, same_order
from ranktrace_analyzer.derived.samples.resumes import Checkpoint, find_resumes, thrown_away
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.samples.tables import SHOWN_SAMPLES, sample_names

_SAVE_THE_PLACE = (
    "save the loader's place with the model: use `StatefulDataLoader`, or restore the epoch with `set_epoch` and skip "
    "exactly the batches that were used"
)


def _after_whole_epoch(run: Run, epoch: Epoch, checkpoint: Checkpoint) -> Outcome:
    earlier = checkpoint.epoch.loader.epochs[: checkpoint.epoch.number]
    if epoch.first.shuffles:
        for each in earlier:
            if not thrown_away(run, epoch.first) and same_order(checkpoint.run, each, run, epoch):
                message = f"after the resume, training repeats the order of {each.label} before the checkpoint"
                return Finding(message, "warning", help="restore the epoch number, and pass it to `set_epoch`")
    return Verified(f"the resume began a new epoch after {checkpoint.epoch.label}")


def _judge(run: Run, epoch: Epoch, checkpoint: Checkpoint) -> Outcome:
    if checkpoint.ends_epoch:
        return _after_whole_epoch(run, epoch, checkpoint)
    column, claims = identity_column(run, epoch, checkpoint.run), claims_of(run, epoch)
    if column is None:
        return Skipped("these samples have no indices, and a bundle lacks their contents; check the two traces")
    columns, unused = ("batch", "sample", "content"), thrown_away(run, epoch.first)
    before = deliveries(checkpoint.run, checkpoint.epoch, *columns).filter(pl.col("batch") < checkpoint.batches)
    after = deliveries(run, epoch, *columns).filter(pl.col("batch") >= unused)
    seen, going_on = before[column].unique(), after[column].unique()
    again = going_on.filter(going_on.is_in(seen.implode()))
    if claims.replaces or claims.repeats:
        replays = not unused and same_order(checkpoint.run, checkpoint.epoch, run, epoch)
    elif column == "content":  # a stream has duplicates of its own
        replays = len(again) >= max(2, min(len(seen), len(going_on)) / 2)
    else:
        padding = claims.padding_budget if epoch.first.finished else 0
        replays = len(again) > padding or len(again) == len(seen) > 0 and len(after) > padding + len(seen)
    place = f"the checkpoint ({count_of(checkpoint.batches, 'batch')} into {checkpoint.epoch.label})"
    if replays:
        letters: dict[int, str] = {}
        frames = {"before the checkpoint": before, "after the resume": after}
        rank = epoch.first.rank
        rows = {
            label: sample_names(own.filter(rank=rank).head(SHOWN_SAMPLES), letters) for label, own in frames.items()
        }
        return Finding(
            f"after the resume, {count_of(len(again), 'sample')} from before {place} are trained on again",
            samples=again if column == "sample" else [],
            count=len(again),
            evidence=[Table(rows, caption=f"(rank {rank})")],
            help=_SAVE_THE_PLACE,
        )
    saved, resumed = checkpoint.epoch.first, epoch.first
    done = checkpoint.batches + (saved.info.get("skipped") or saved.setting("skip_batches") or 0)
    passed = unused + (resumed.info.get("skipped") or resumed.setting("skip_batches") or 0)
    same_shape = (len(epoch.ranks), resumed.info["batch_size"]) == (
        len(checkpoint.epoch.ranks),
        saved.info["batch_size"],
    )
    # A loader that restored its own state may count the batches that it replayed to itself twice.
    is_counted = same_shape and not any(event["loader"] for event in run.events("restore"))
    lost = (passed - done) * len(epoch.ranks) * resumed.largest_batch if is_counted else 0
    is_whole = epoch.finished and done == checkpoint.batches and not checkpoint.run.doubts
    if is_whole and column == "sample" and not (claims.replaces or claims.repeats or claims.subsamples):
        lost = (epoch.length or 0) - len(seen) - len(going_on) + len(again)
        lost *= lost > claims.drop_budget
    if lost > 0:
        skipped = deliveries(run, epoch, *columns).filter(pl.col("batch").is_between(done, unused, "left"))["sample"]
        message = f"the resume skips {count_of(lost, 'sample')} that were not trained on before {place}"
        return Finding(message, samples=skipped if same_shape else [], count=lost, help=_SAVE_THE_PLACE)
    return Verified(f"the resume went on from {place}, and repeated none of its {count_of(len(seen), 'sample')}")


@rule
def resume_replay(run: Run) -> Iterator[Outcome]:
    """After a resume, training repeats or skips samples.

    ## What it checks

    When training state is loaded, the epoch must go on from the checkpoint. The checkpoint may lie in the same
    process, in an earlier attempt or run in the same folder, or in the trace named by `check --after`.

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
    resumes = list(find_resumes(run))
    for epoch, candidates in resumes:
        outcomes = [_judge(run, epoch, checkpoint) for checkpoint in reversed(candidates)]
        # One checkpoint that fits is enough.
        outcome = next((each for each in outcomes if not isinstance(each, Finding)), outcomes[0] if outcomes else None)
        if isinstance(outcome, Finding):
            outcome.ranks, outcome.dataset, outcome.where = epoch.ranks, epoch.loader.name, epoch.where
        yield outcome or Skipped(
            "state was loaded, but not saved in this trace; if it is a resume, use `check --after`"
        )
    if not resumes:
        yield Skipped("the run did not resume")

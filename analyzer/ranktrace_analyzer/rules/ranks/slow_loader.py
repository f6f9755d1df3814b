from collections.abc import Iterator

import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, training_loaders
from ranktrace_analyzer.derived.loaders.waits import waits_of
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule

FEWEST_SECONDS = 2.0  # a shorter wait may be one hiccup of the machine
TIMES_THE_OTHERS, SHARE_OF_THE_RUN = 3, 0.1


def _judge(run: Run, loader: Loader) -> Outcome:
    name = loader.name
    if len(loader.epochs[0].ranks) < 2 or loader.first.info.source != "loader":
        return Inapplicable(f"only one rank, or none, waits for the {name} loader", name)
    if len(waits := waits_of(run, loader)) < 2:
        return Skipped(f"the trace does not show how long several ranks waited for the {name} loader", name)
    usual = waits["waited"][len(waits) // 2]
    limit = pl.max_horizontal(FEWEST_SECONDS, TIMES_THE_OTHERS * usual, SHARE_OF_THE_RUN * pl.col("span"))
    if not len(slow := waits.filter(pl.col("waited") > limit)):
        batches = int(waits["batches"].sum())
        return Verified(
            f"no rank waited much longer than the others for {count_of(batches, 'batch')}", name, batches, batches
        )
    rank, waited, _, batches = slow.row(0)
    return Finding(
        f"rank {rank} waited {waited:,.1f} s for {count_of(batches, 'batch')}, and the usual rank {usual:,.1f} s",
        "note",
        ranks=slow["rank"].to_list(),
        dataset=name,
        count=0,
        where=f"{loader.site}, {name} loader",
        notes=[f"{name_ranks(slow['rank'][1:])} also waited long"] if len(slow) > 1 else [],
        help="see whether that rank's files, disk or cores are slower, and give its loader more workers",
    )


@rule
def slow_loader(run: Run) -> Iterator[Outcome]:
    """One rank waits for its data much longer than the others.

    ## What it checks

    The time from asking a training loader for a batch to getting it is added up for each rank. A rank gets a note if
    it waited over three times as long as the median rank, over two seconds, and over a tenth of the time. Ranks that
    share gradients all go at its pace.

    ## Usual causes

    - Its shards lie on a slower disk, or are not in its node's cache.
    - Its samples take longer to decode, or its node has fewer free cores.

    ## How to fix it

    Shuffle the shards before they are dealt out, and raise `num_workers`. `ranktrace show` gives each rank's wait.

    ## What it leaves alone

    The first batch of a pass; ranks that all wait alike; loops with no torch loader; a dispatching loader.
    """
    yield from (_judge(run, loader) for loader in training_loaders(run))

"""Loaders that are started again for every batch, as by `next(iter(loader))`."""

from ranktrace_analyzer.derived.loaders.epochs import Loader
from ranktrace_analyzer.derived.samples.deliveries import has_indices
from ranktrace_analyzer.derived.samples.orders import same_order
from ranktrace_analyzer.reading.run import Run

FEWEST_STARTS = 4  # a job may take a first batch for a shape, a warm-up and a trial step


def only_begins(run: Run, loader: Loader) -> bool:
    """Whether the job's own loop took one batch from each pass, stepped in between, and got the first one again."""
    first = loader.epochs[0]
    if len(loader.epochs) < FEWEST_STARTS or loader.epochs[-1].first.first_step == first.first.first_step:
        return False
    passes = [each for epoch in loader.epochs for each in epoch.passes.values()]
    if len({(each.roots, each.info.view) for each in passes if each.rank == first.first.rank}) > 1:
        return False
    # A trainer that names the phase cuts an epoch to one batch only when it is told to.
    if any(each.batches > 1 or each.finished or each.info.phase is not None for each in passes):
        return False
    return has_indices(run, first) and same_order(run, first, run, loader.epochs[1]) is not False

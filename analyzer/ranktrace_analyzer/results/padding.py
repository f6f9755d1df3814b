"""How an evaluation was padded: what a merge of all its rows would count twice."""

import numpy as np

from ranktrace_analyzer.derived.layout import one_rank_a_replica
from ranktrace_analyzer.results.evaluated import Evaluated
from ranktrace_analyzer.run import Run
from ranktrace_analyzer.wording import count_of


def padding_entries(run: Run, rows: Evaluated) -> np.ndarray:
    """Entries that even out the replicas' batches, in the order of the steps. Wholesale repeats are not padding."""
    replicas = one_rank_a_replica(run, rows.epoch) if len(rows) > rows.distinct else []
    if len(replicas) < 2 or rows.epoch.first.setting("replacement"):
        return np.zeros(0, np.int64)
    counted = np.isin(rows.rank, replicas)
    if np.bincount(rows.key[counted]).min() > 1:
        return np.zeros(0, np.int64)
    found = np.flatnonzero(rows.is_padding & counted)
    return found[np.argsort(rows.batch[found], kind="stable")]


def early_padding(run: Run, rows: Evaluated) -> np.ndarray:
    """The padding in steps before the last. Empty if there are more repeats than evening out a step could need."""
    padding = padding_entries(run, rows)
    early = padding[rows.batch[padding] < rows.batch.max()]
    return early if len(early) and np.bincount(rows.batch[early]).max() < len(rows.shares) else early[:0]


def describe_padding(run: Run, rows: Evaluated) -> str | None:
    padding = padding_entries(run, rows)
    if not len(padding):
        return None
    if not len(early_padding(run, rows)):
        return f"the loader repeated {count_of(len(padding), 'sample')} to give every rank as many rows"
    sizes, added = np.bincount(rows.batch), np.bincount(rows.batch[padding], minlength=rows.batch.max() + 1)
    if (sizes[:-1] != sizes[0]).any() or (added[:-1] != added[0]).any():
        return f"{np.count_nonzero(added):,} of {count_of(len(sizes), 'step')} were padded with repeated samples"
    lead = next(iter(rows.shares.values()))
    firsts = lead.start + np.searchsorted(rows.batch[lead.start : lead.stop], rows.batch[padding])
    with_first = np.array_equal(rows.key[np.minimum(firsts, len(rows) - 1)], rows.key[padding])
    filler = "its first sample" if with_first else "repeated samples"
    return f"every batch of {sizes[0] - added[0]:,} was padded to {sizes[0]:,} with {filler}"

"""How an evaluation was padded: what a merge of all its rows would count twice."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ranktrace.format.events import Metric
from ranktrace_analyzer.derived.loaders.epochs import Epoch, Loader, epoch_of_pass
from ranktrace_analyzer.derived.loaders.layout import one_rank_a_replica
from ranktrace_analyzer.derived.results.evaluated import Evaluated, evaluated
from ranktrace_analyzer.derived.results.reductions import counted_rows
from ranktrace_analyzer.findings.evidence import Table
from ranktrace_analyzer.findings.outcomes import Finding
from ranktrace_analyzer.findings.wording import count_of, join_words
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.results.describing import NAME_THEM, name_keys

DROP_BY_ID = "gather sample ids with the predictions and drop repeats by id"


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


def padded_steps(run: Run, epoch: Epoch) -> Iterator[Finding]:
    rows = evaluated(run, epoch)
    if rows is None or not rows.has_order or not len(early := early_padding(run, rows)):
        return
    step = np.flatnonzero(rows.batch == rows.batch[early[0]])[-16:]
    witness = {"rank": list(map(str, rows.rank[step])), "sample": list(map(str, rows.sample[step]))}
    yield Finding(
        f"evaluation steps before the last hold {count_of(len(early), 'row')} of padding, which no cut of the merged "
        "rows' tail removes",
        "warning",
        ranks=np.unique(rows.rank[early]).tolist(),
        dataset=epoch.loader.name,
        samples=rows.sample[early],
        where=f"{epoch.where}, rank {rows.rank[early[0]]}, batch {rows.batch[early[0]]}",
        evidence=[Table(witness, np.flatnonzero(rows.is_padding[step]).tolist(), "padding")],
        notes=[f"{describe_padding(run, rows)}: {len(rows):,} rows for {count_of(rows.distinct, 'sample')}"],
        help=f"{DROP_BY_ID}, or use a batch size divisible by {len(rows.shares)}; if the job already drops them, "
        f"{NAME_THEM} to have that checked",
    )


def padded_metrics(run: Run) -> Iterator[Finding]:
    given: dict[tuple[Epoch, str], Counter[int]] = {}
    for event in run.all(Metric):
        if (epoch := epoch_of_pass(run).get((event.rank, event.pass_id))) and epoch.finished:
            given.setdefault((epoch, event.kind), Counter())[event.rank] = event.rows
    last: dict[Loader, Epoch] = {epoch.loader: epoch for epoch, _ in given}
    for epoch in last.values():
        if (rows := evaluated(run, epoch)) is None or not len(padding := padding_entries(run, rows)):
            continue
        kinds = sorted(kind for (each, kind), own in given.items() if each is epoch and sum(own.values()) == len(rows))
        if kinds:
            yield _merged_padding(rows, padding, f"{join_words(kinds[:3])} merged", epoch.where)


def padded_counts(run: Run, epoch: Epoch) -> Iterator[Finding]:
    rows = evaluated(run, epoch)
    if rows is not None and len(padding := padding_entries(run, rows)) and (reduction := counted_rows(run, rows)):
        where = f"{reduction.site}, {epoch.loader.name} loader, {epoch.label}"
        yield _merged_padding(rows, padding, "an all-reduce counts", where)


def _merged_padding(rows: Evaluated, padding: np.ndarray, subject: str, where: str) -> Finding:
    repeated = np.unique(rows.key[padding])
    return Finding(
        f"{subject} {len(rows):,} rows for {count_of(rows.distinct, 'sample')}: padding repeats "
        f"{name_keys(rows, repeated)}",
        "warning",
        ranks=np.unique(rows.rank[padding]).tolist(),
        dataset=rows.epoch.loader.name,
        samples=rows.samples_of(repeated),
        count=len(repeated),
        where=f"{where}, rank {rows.rank[padding[0]]}, batch {rows.batch[padding[0]]}",
        notes=["the metric's value depends on the number of ranks"],
        help="for figures that you report, evaluate on one device or with a sampler that does not pad",
    )

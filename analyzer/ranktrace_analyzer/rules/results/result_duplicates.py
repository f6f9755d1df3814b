from collections.abc import Iterator

import numpy as np

from ranktrace_analyzer.derived.loaders.epochs import used_loaders
from ranktrace_analyzer.derived.results.matching import Match
from ranktrace_analyzer.derived.results.scope import Traced, by_cause, held, scope
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped
from ranktrace_analyzer.findings.wording import agree, count_of, name_ranks
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.results import describing
from ranktrace_analyzer.rules.results.describing import NAME_THEM, name_keys
from ranktrace_analyzer.rules.results.padding import (
    DROP_BY_ID,
    describe_padding,
    early_padding,
    padded_counts,
    padded_metrics,
    padded_steps,
)
from ranktrace_analyzer.rules.rule import judges_evaluation, rule, tells_of_values


@tells_of_values
@judges_evaluation
@rule
def result_duplicates(run: Run) -> Iterator[Outcome]:
    """Final results count a sample twice.

    ## What it checks

    Each row of what the job saved, returned or scored is traced to the sample that it was computed from. No sample
    may have two rows. It warns when a torchmetrics metric or an all-reduced count includes padding. Where no result
    is seen, it warns of padding in evaluation steps before the last, because no cut of the tail removes that.

    ## Usual causes

    - A sampler repeats samples to give every rank as many, and the gathered rows are not cut to the dataset's length.
    - The rows are cut, but the padding is not at their end: they were joined rank by rank, or every batch was padded.
    - `Accelerator.gather` is used in place of `gather_for_metrics`, or the stream has no length to trim by.
    - Every rank evaluates the whole dataset, and the results are merged.

    ## How to fix it

    Gather sample ids with the predictions and drop repeats by id. With `DistributedSampler`, interleaving the ranks'
    rows and keeping the first `len(dataset)` also works.

    ## What it leaves alone

    Padding that was cut off, padding in training, one file a rank, several outputs for every sample, resampled rows,
    and samples that merely have equal content. In a stream only a wrapped tail or a repeated rank counts.
    """
    found = scope(run)
    repeating, clean = [], []
    for origin, match in found.whole:
        if match.is_right or held(match).max() == 1:
            clean.append((origin, match))
        elif _repeats_on_purpose(match):
            yield Inapplicable(f"the result at {origin.result.site} has several rows for every sample")
        else:
            repeating.append((origin, match))
    for group in by_cause(repeating):
        yield _repeats(run, group)
    for group in by_cause(clean):
        yield describing.verified(group, "hold no sample twice")
    yield from (metrics := list(padded_metrics(run)))
    settled = {match.rows.epoch.loader for _, match in found.whole}
    for loader in used_loaders(run):
        finished = [epoch for epoch in loader.epochs if epoch.finished and len(epoch.passes) > 1]
        if loader.phase != "evaluate" or not finished:
            continue
        if all(each.dataset != loader.name for each in metrics):
            yield from padded_counts(run, finished[-1])
        if loader not in settled:
            yield from padded_steps(run, finished[-1])
    if found.shares and not found.whole:
        yield Skipped("each rank keeps its own rows, padding included", remedy=f"after merging them, {NAME_THEM}")
    yield from describing.results_left_out(run)


def _repeats_on_purpose(match: Match) -> bool:
    """Every sample comes again, and not because ranks did the same work: several draws, views or generations."""
    rows = match.rows
    if held(match).min() < 2 and rows.copies.min() < 2:
        return False
    if any(len(share) != rows.distinct for share in rows.shares.values()) and rows.copies.min() > 1:
        first = next(iter(rows.shares.values()))
        peers = [np.array_equal(rows.key[first], rows.key[share]) for share in rows.shares.values()]
        return sum(peers) != rows.copies.min()
    differ = len(np.unique(match.column.views["result"])) > rows.distinct
    return differ or bool(held(match).min() > rows.copies.max())


def _times(counts: np.ndarray) -> str:
    if counts.min() != counts.max():
        return f"up to {counts.max():,} times"
    return {2: "twice", 3: "three times"}.get(int(counts[0]), f"{counts[0]:,} times")


def _repeats(run: Run, group: list[Traced]) -> Finding:
    origin, match = group[0]
    rows, counts, keys = match.rows, held(match), match.keys
    repeated, lost = np.flatnonzero(counts > 1), np.flatnonzero(counts == 0)
    tally = f"{name_keys(rows, repeated)} {agree(len(repeated), 'counts', 'count')} {_times(counts[repeated])}"
    subject, notes = f"the {describing.rows_of(origin, match)}", []
    if len(lost):
        message = f"{subject} cover only {rows.distinct - len(lost):,} of {count_of(rows.distinct, 'sample')}"
        notes.append(f"{tally}; {name_keys(rows, lost)} {agree(len(lost), 'was', 'were')} computed and discarded")
    else:
        message = f"{subject} are of only {count_of(rows.distinct, 'sample')}: {tally}"
    is_repeat = match.is_repeat
    first = int(is_repeat.argmax())
    if rows.has_order and match.decided and first < rows.distinct and (np.diff(keys[~is_repeat]) == 1).all():
        shifted = (keys[first : rows.distinct] != np.arange(first, min(len(keys), rows.distinct))).all()
        which = f"every row from {first:,} on belongs" if shifted else f"from row {first:,} on, rows belong"
        notes.append(f"nothing was reordered, but {which} to another sample")
    wholesale = rows.copies.min() > 1
    if padding := describe_padding(run, rows):
        cut = match.pattern != "other" and len(keys) < len(rows)
        kept = f"{len(rows):,} rows were gathered and the first {len(keys):,} kept" if cut else "those rows were kept"
        notes.append(f"{padding}; {kept}")
    elif wholesale:
        notes.append(f"{rows.copies.min():,} ranks evaluated each sample, and their rows were merged")
    marked = [at for at in range(first, min(first + 8, len(keys))) if (keys[first : at + 1] == keys[first]).all()]
    senders = name_ranks(rows.rank[match.entries[marked]].tolist())
    caption = f"sample {rows.sample[match.entries[first]]} again, from {senders}"
    return Finding(
        message,
        "error" if match.channel else "warning",
        ranks=describing.source_ranks(match),
        dataset=rows.epoch.loader.name,
        samples=rows.samples_of(repeated),
        count=len(repeated),
        where=describing.where(origin, match),
        evidence=describing.order_around(origin, match, marked, caption),
        notes=notes + describing.also_in(group),
        help=_advice(run, match),
        follows=("gather-corrupt", "duplicate-samples") if wholesale else (),
    )


def _advice(run: Run, match: Match) -> str:
    rows = match.rows
    if rows.copies.min() > 1:
        return "give each data-parallel replica its own share of the dataset, and merge one rank of each replica"
    if len(early_padding(run, rows)):
        return f"{DROP_BY_ID}, or use a batch size divisible by {len(rows.shares)}"
    if not rows.has_order:
        return f"{DROP_BY_ID}, or give the stream a length, so that its padding can be trimmed"
    if any(layer.package == "accelerate" for layer in rows.epoch.first.info.chain):
        return f"let `gather_for_metrics` trim each batch as it comes from its loader, or {DROP_BY_ID}"
    return f"put the rows in dataset order and then keep the first {rows.distinct:,}, or {DROP_BY_ID}"

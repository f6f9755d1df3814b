from collections.abc import Callable, Iterator

import polars as pl

from ranktrace.format.events import Contrast
from ranktrace_analyzer.derived.loaders.epochs import Loader, events_of, pass_keys, training_loaders
from ranktrace_analyzer.derived.loaders.steps import PASS
from ranktrace_analyzer.derived.tokens.row_samples import with_samples
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.towers import pairs_in, towers_of
from ranktrace_analyzer.findings.outcomes import (
    NEEDS_VALUES,
    Finding,
    Inapplicable,
    Outcome,
    Severity,
    Skipped,
    Verified,
)
from ranktrace_analyzer.findings.wording import count_of, name_ranks, some_of
from ranktrace_analyzer.reading.run import Run, derived
from ranktrace_analyzer.rules.losses.naming import place_of_batch, samples_at
from ranktrace_analyzer.rules.rule import rule, tells_of_values


def _is_local(each: Contrast) -> bool:
    """A global loss has a row for every rank's samples, so most of its targets are rightly other ranks'."""
    return each.rows <= each.own_candidates < each.candidates


def _finding(
    run: Run,
    loader: Loader,
    watched: list[Contrast],
    rows_of: Callable[[Contrast], list[int]],
    words: tuple[str, str, Severity],
) -> Iterator[Finding]:
    if not (faulty := [each for each in watched if rows_of(each)]):
        return
    (says, advice, severity), ranks = words, {each.rank for each in faulty}
    count, total = sum(len(rows_of(each)) for each in faulty), sum(each.rows for each in watched if each.rank in ranks)
    places = ((each.rank, each.pass_id, each.batch, row) for each in faulty if _is_local(each) for row in rows_of(each))
    yield Finding(
        f"on {name_ranks(ranks)}, {says}",
        severity,
        ranks=list(ranks),
        dataset=loader.name,
        samples=samples_at(run, loader, places)["sample"],
        where=place_of_batch(run, vars(faulty[0])),
        notes=[f"this is so of {some_of(count, count_of(total, 'target'), total)} in the batches watched there"],
        help=advice,
    )


@derived
def _gathering_passes(run: Run) -> set[tuple[int, int]]:
    is_matrix = pl.col("shape").str.count_matches(",") == 1
    is_gathered = pl.col("op").str.starts_with("all_gather") & is_matrix & pl.col("dtype").str.contains("float")
    columns = ("op", "shape", "dtype", "pass_id")
    return set(run.collect(lambda rows: rows.filter(is_gathered).select(PASS).unique(), "collectives", *columns).rows())


def _gathers_embeddings(run: Run, loader: Loader) -> bool:
    """Whether a matrix of floats is gathered while it trains."""
    return not _gathering_passes(run).isdisjoint(pass_keys(loader))


_FOREIGN: tuple[str, str, Severity] = (
    "the loss's targets point at embeddings that other ranks sent, and not at its own samples' positives",
    "add the rank's offset to the targets: `arange(n) + rank * n`",
    "error",
)
_MASKED: tuple[str, str, Severity] = (
    "true positives are masked out of the scores, so the loss can never choose them",
    "where the mask spares each row's positive, use the same offset as the targets do",
    "error",
)
_TWINNED: tuple[str, str, Severity] = (
    "some positives are also among their own negatives, as another sample's equal embedding",
    "keep samples with equal positives out of one global batch, or mask them",
    "note",
)


def _equal_answers(run: Run, loader: Loader) -> Iterator[Finding]:
    """Dropout hides that two embeddings are of one text, and the tokens do not."""
    towers, is_global = towers_of(run, loader), _gathers_embeddings(run, loader)
    if not run.has_values or not ((towers and is_global) or "positive" in towers) or not (scan := scan_of(run, loader)):
        return
    pairs = with_samples(run, loader, pairs_in(scan), "sample")
    batch = ["epoch", "batch", *["rank"] * (not is_global)]
    if len(twinned := pairs.filter(pl.col("digest").n_unique().over(*batch, "digest_right") > 1)):
        batches = count_of(pairs.n_unique(batch), "gathered batch" if is_global else "batch")
        yield Finding(
            f"in {some_of(twinned.n_unique(batch), batches, pairs.n_unique(batch))}, several samples have one positive",
            "note",
            ranks=twinned["rank"].unique().to_list(),
            dataset=loader.name,
            samples=twinned["sample"].drop_nulls(),
            where=place_of_batch(run, twinned.row(0, named=True)),
            notes=["under a loss with in-batch negatives, it is then also one of their negatives"],
            help=_TWINNED[1],
        )


def _judge(run: Run, loader: Loader) -> Iterator[Outcome]:
    name, watched = loader.name, events_of(run, loader, Contrast)
    local = [each for each in watched if _is_local(each)]
    yield from _finding(run, loader, local, lambda each: each.foreign, _FOREIGN)
    yield from _finding(run, loader, watched, lambda each: each.masked, _MASKED)
    yield from list(_finding(run, loader, local, lambda each: each.twinned, _TWINNED)) or _equal_answers(run, loader)
    batches = len({(each.rank, each.pass_id, each.batch) for each in local})
    if {each.rank for each in local} >= set(loader.epochs[0].ranks):
        statement = f"each rank's targets are embeddings that it sent, in the {count_of(batches, 'batch')} watched"
        yield Verified(statement, name, batches, loader.batches, "sampled")
    elif watched and not any(each.rows < each.candidates for each in watched):
        yield Inapplicable(f"the {name} loader's loss has a row for every rank's samples", name)
    elif _gathers_embeddings(run, loader) and run.is_redacted and not run.has_losses:
        yield Skipped(NEEDS_VALUES, name)
    elif _gathers_embeddings(run, loader):
        yield Skipped(f"what is gathered in the {name} loader's steps was not found among a loss's choices", name)
    else:
        yield Inapplicable(f"no embeddings are gathered in the {name} loader's steps", name)


@tells_of_values
@rule
def contrastive_targets(run: Run) -> Iterator[Outcome]:
    """After a gather of embeddings, a rank's targets point at other samples, or its positives are masked.

    ## What it checks

    On the first 8 batches of a pass and every 128th, it finds the embeddings that a rank sent among those that its
    `cross_entropy` chooses from. Each target must be one of them, and must not have been masked. Equal positives that
    serve as each other's negatives are a note.

    ## Usual causes

    - The targets are `arange(n)` on every rank, which is right only on rank 0.
    - The targets have the rank's offset, and a mask that spares the positives has not.

    ## How to fix it

    Offset the targets, and every index that goes with them, by `rank * n`.

    ## What it leaves alone

    Local losses with a rank offset, or with the rank's own embeddings first; global losses, in which every rank scores
    all the samples.
    """
    for loader in training_loaders(run):
        yield from _judge(run, loader)

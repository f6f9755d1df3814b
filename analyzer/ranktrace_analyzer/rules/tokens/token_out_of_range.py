from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.ranks.failures import fatal_failures, has_failed
from ranktrace_analyzer.derived.samples.deliveries import deliveries, place_of
from ranktrace_analyzer.derived.tokens.consumers import consumer_of, ranges_matter
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scanned import Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import agree, count_of
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import Offenders, how_many, of_loader, readable, skipped, unread

_LAG = 3  # batches that may be queued on a GPU before its assert is seen


def _first_past(limit: int, rows: Rows) -> tuple[int, int]:
    at = int(np.argmax(rows.landmarks.tokens >= limit)) if rows.has_tokens else 0
    return at, at + 1


def _ended_run(run: Run, first: pl.DataFrame) -> bool:
    """Whether the run failed at one of these batches. A model that went on past them has some way to handle them."""
    if not has_failed(run):
        return False
    places = first.unique("rank", keep="first").select("rank", "pass_id", "batch").iter_rows()
    later = ((passes(run)[rank, pass_id], batch) for rank, pass_id, batch in places)
    return any(each.called <= batch + _LAG for each, batch in later)


def _past_embedding(run: Run, scan: Scan, size: int) -> Iterator[Finding]:
    in_text = Offenders(run, scan, scan.showing(Sign.PAST_EMBEDDING))
    if not (offenders := in_text or Offenders(run, scan, scan.showing(Sign.PAD_PAST_EMBEDDING))):
        return
    failed, tokenizer = _ended_run(run, offenders.rows), scan.vocabulary.size
    grown = tokenizer is not None and tokenizer > size
    subject = offenders.subject("holds", "hold") if in_text else offenders.subject("is padded with", "are padded with")
    yield offenders.finding(
        f"{subject} a token id past the model's embedding of {size:,} rows",
        *[offenders.excerpt(f"{size:,} or more", place=lambda rows: _first_past(size, rows))] if in_text else [],
        # A model that does not fail on them replaces such ids, or embeds them elsewhere.
        severity="error" if failed else "warning" if grown and scan.consumer.causal else "note",
        notes=[f"the tokenizer has {count_of(tokenizer or 0, 'token')}"] * grown,
        help="call model.resize_token_embeddings(len(tokenizer)) after adding tokens"
        if grown
        else "use the tokenizer that belongs to the model, or enlarge its embedding",
    )


def _negative(run: Run, scan: Scan) -> Iterator[Finding]:
    """Negative ids are placeholders, unless a lookup failed on them."""
    if not any("bad-index" in failure.event["signs"] for failure in fatal_failures(run)):
        return
    offenders = Offenders(run, scan, scan.showing(Sign.NEGATIVE_ID))
    if offenders and _ended_run(run, offenders.rows):
        yield offenders.finding(
            f"{offenders.subject('holds', 'hold')} a negative token id, which no embedding has a row for",
            help="pad input ids with the pad token, and mask a copy of them for the labels",
        )


def _ids(run: Run, scan: Scan) -> Iterator[Outcome]:
    if not (size := scan.consumer.embeddings):
        yield skipped(scan, "did not reach a model with an `nn.Embedding`")
    elif findings := list(_past_embedding(run, scan, size)) or list(_negative(run, scan)):
        yield from findings
    else:
        yield Verified(f"every token id of {how_many(run, scan)} is below {size:,}{of_loader(run, scan)}")


def _labels(run: Run, scan: Scan) -> Iterator[Finding]:
    if offenders := Offenders(run, scan, scan.showing(Sign.PAST_OUTPUTS).filter(~shows(Sign.PAST_EMBEDDING))):
        outputs = max(loss["classes"] for loss in scan.consumer.losses)
        yield offenders.finding(
            f"{offenders.subject('has', 'have')} a label past the model's {count_of(outputs, 'output')}",
            severity="error" if _ended_run(run, offenders.rows) else "note",
            help="give the model's head an output for every label, and number labels from 0",
        )
    if offenders := Offenders(run, scan, scan.showing(Sign.NEGATIVE_LABEL)):
        label, ignored = offenders.witness_rows.column("negative_label")[0], min(scan.consumer.ignored)
        yield offenders.finding(
            f"{offenders.subject('has', 'have')} the label {label}, but the loss ignores only {ignored}",
            severity="error" if _ended_run(run, offenders.rows) else "note",
            help=f"mask labels with {ignored}, or give the loss ignore_index={label}",
        )


def _classes(run: Run, loader: Loader) -> Iterator[Outcome]:
    if not (losses := consumer_of(run, loader).class_losses):
        return
    outputs, label = max(loss["classes"] for loss in losses), pl.col("label")
    is_wrong = ~label.is_between(0, outputs - 1) & ~label.is_in([loss["ignore"] for loss in losses])
    found = [
        (epoch, deliveries(run, epoch, "pass_id", "batch", "sample", "label").filter(is_wrong))
        for epoch in loader.epochs
    ]
    if not (wrong := [(epoch, rows) for epoch, rows in found if len(rows)]):
        yield Verified(f"every class label of the {loader.name} loader is below {outputs:,}")
        return
    rows = pl.concat(rows for _, rows in wrong)
    rank, _, batch, _, value = rows.row(0)
    example = "" if run.is_redacted else f", such as {value}"
    count = rows["sample"].n_unique() if rows["sample"][0] >= 0 else len(rows)
    yield Finding(
        f"{count_of(count, 'sample')} {agree(count, 'has', 'have')} a class that the model's "
        f"{count_of(outputs, 'output')} cannot give{example}",
        severity="error" if _ended_run(run, rows) else "note",
        ranks=rows["rank"].unique().to_list(),
        dataset=loader.name,
        samples=rows["sample"],
        count=count,
        where=place_of(run, wrong[0][0], rank, batch),
        help=f"number the classes from 0 to {outputs - 1}, or give the model more outputs",
    )


@rule
def token_out_of_range(run: Run) -> Iterator[Outcome]:
    """A token id is past the embedding, or a label is past the model's outputs.

    ## What it checks

    Token ids, padding included, against the model's largest embedding, and labels against the number of classes and
    the ignore value that the loss was given. On a GPU these end in a device-side assert that names no sample. If the
    run did not fail, the model may handle such ids itself, and the finding is milder.

    ## Usual causes

    - Tokens were added to the tokenizer, often a pad token, and the embedding was not resized.
    - Input ids are padded with -100, or are the very tensor in which the labels are masked.
    - The tokenizer is another model's.
    - Classes are numbered from 1, or labels are masked with -1 while the loss ignores -100.

    ## How to fix it

    Call `model.resize_token_embeddings(len(tokenizer))`, set `num_labels`, or mask with the loss's ignore value.

    ## What it leaves alone

    Added tokens above `vocab_size` that the embedding has room for; negative placeholders for images.
    """
    if run.is_redacted and not ranges_matter(run):
        if readable(run) or any(structure["class_label"] for structure in run.events("structure")):
            yield Skipped(NEEDS_VALUES)
        else:
            yield from unread(run)
        return
    yield from unread(run)
    for scan in readable(run):
        yield from _ids(run, scan)
        yield from _labels(run, scan)
    for loader in used_loaders(run):
        yield from _classes(run, loader)

from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.loaders.passes import passes
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.derived.ranks.failures import fatal_failures, has_failed
from ranktrace_analyzer.derived.samples.deliveries import delivered, place_of
from ranktrace_analyzer.derived.tokens.consumers import consumer_of, ranges_matter
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.scan import scan_of
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.signs import Block, Found, Sign, at_rows, detector, shows
from ranktrace_analyzer.derived.tokens.unread import unread_tokens
from ranktrace_analyzer.findings.outcomes import NEEDS_VALUES, Finding, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import agree, count_of
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules.rule import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import FaultyRows, how_many
from ranktrace_analyzer.rules.tokens.judging import judge_loader, skipped, verified

PAST_EMBEDDING, PAD_PAST_EMBEDDING, NEGATIVE_ID = Sign(), Sign(), Sign()
PAST_OUTPUTS, NEGATIVE_LABEL = Sign(), Sign()
LAG = 3  # batches that may be queued on a GPU before its assert is seen; a guess, which no GPU has confirmed


@detector
def _ids_out_of_range(block: Block) -> Found:
    rows, size = block.rows, block.consumer.embeddings
    yield at_rows(NEGATIVE_ID, rows, rows.column("negative_ids") > 0)
    if not size:
        return
    yield at_rows(PAD_PAST_EMBEDDING, rows, (rows.column("padding_max") >= size) & ~rows.decoder)
    tokens, filled = rows.landmarks.tokens, np.flatnonzero(np.diff(rows.offsets))
    if tokens.max(initial=0) >= size:
        is_past = np.zeros(len(rows.start), bool)
        is_past[filled] = np.maximum.reduceat(tokens, rows.start[filled]) >= size
        yield at_rows(PAST_EMBEDDING, rows, is_past & (~rows.decoder | block.consumer.encoder_decoder))


@detector
def _labels_out_of_range(block: Block) -> Found:
    rows, consumer = block.rows, block.consumer
    if consumer.losses:
        outputs = max(loss.classes for loss in consumer.losses)
        if (rows.labelling.ignore or 0) < outputs:
            yield at_rows(PAST_OUTPUTS, rows, rows.column("label_max") >= outputs)
        yield at_rows(NEGATIVE_LABEL, rows, ~np.isin(rows.column("negative_label"), [0, *consumer.ignored]))


def _first_past(limit: int, rows: Rows) -> tuple[int, int]:
    at = int(np.argmax(rows.landmarks.tokens >= limit)) if rows.has_tokens else 0
    return at, at + 1


def _ended_run(run: Run, rows: Pieces) -> bool:
    """Whether the run failed at one of these batches. A model that went on past them has some way to handle them."""
    if not has_failed(run):
        return False
    firsts = rows.collect(lambda own: own.unique("rank", keep="first"), "rank", "pass_id", "batch")
    places = firsts.unique("rank", keep="first").iter_rows()
    later = ((passes(run)[rank, pass_id], batch) for rank, pass_id, batch in places)
    return any(each.called <= batch + LAG for each, batch in later)


def _past_embedding(run: Run, scan: Scan, size: int) -> Iterator[Finding]:
    in_text = FaultyRows(run, scan, scan.showing(PAST_EMBEDDING))
    if not (faulty := in_text or FaultyRows(run, scan, scan.showing(PAD_PAST_EMBEDDING))):
        return
    failed, tokenizer = _ended_run(run, faulty.rows), scan.vocabulary.size
    grown = tokenizer is not None and tokenizer > size
    subject = faulty.subject("holds", "hold") if in_text else faulty.subject("is padded with", "are padded with")
    # A model that does not fail on them replaces such ids, or embeds them elsewhere.
    severity = "warning" if grown and scan.consumer.causal else "note"
    yield faulty.finding(
        f"{subject} a token id past the model's embedding of {size:,} rows",
        *[faulty.excerpt(f"{size:,} or more", place=lambda rows: _first_past(size, rows))] if in_text else [],
        severity="error" if failed else severity,
        notes=[f"the tokenizer has {count_of(tokenizer or 0, 'token')}"] if grown else [],
        help="call model.resize_token_embeddings(len(tokenizer)) after adding tokens"
        if grown
        else "use the tokenizer that belongs to the model, or enlarge its embedding",
    )


def _negative(run: Run, scan: Scan) -> Iterator[Finding]:
    """Negative ids are placeholders, unless a lookup failed on them."""
    if not any("bad-index" in failure.event.signs for failure in fatal_failures(run)):
        return
    faulty = FaultyRows(run, scan, scan.showing(NEGATIVE_ID))
    if faulty and _ended_run(run, faulty.rows):
        yield faulty.finding(
            f"{faulty.subject('holds', 'hold')} a negative token id, which no embedding has a row for",
            help="pad input ids with the pad token, and mask a copy of them for the labels",
        )


def _labels(run: Run, scan: Scan) -> Iterator[Finding]:
    if faulty := FaultyRows(run, scan, scan.showing(PAST_OUTPUTS).where(~shows(PAST_EMBEDDING))):
        outputs = max(loss.classes for loss in scan.consumer.losses)
        yield faulty.finding(
            f"{faulty.subject('has', 'have')} a label past the model's {count_of(outputs, 'output')}",
            severity="error" if _ended_run(run, faulty.rows) else "note",
            help="give the model's head an output for every label, and number labels from 0",
        )
    if faulty := FaultyRows(run, scan, scan.showing(NEGATIVE_LABEL)):
        label, ignored = faulty.witness_rows.column("negative_label")[0], min(scan.consumer.ignored)
        yield faulty.finding(
            f"{faulty.subject('has', 'have')} the label {label}, but the loss ignores only {ignored}",
            severity="error" if _ended_run(run, faulty.rows) else "note",
            help=f"mask labels with {ignored}, or give the loss ignore_index={label}",
        )


def _judge(run: Run, scan: Scan) -> Iterator[Outcome]:
    size = scan.consumer.embeddings
    findings = list(_past_embedding(run, scan, size)) or list(_negative(run, scan)) if size else []
    yield from (findings := [*findings, *_labels(run, scan)])
    if not size:
        yield skipped(scan, "did not reach a model with an `nn.Embedding`")
    elif findings:
        yield skipped(scan, "has ids or labels out of range, which the model may handle itself")
    elif not scan.consumer.knows_embedding:
        yield skipped(scan, "reaches a model with several embeddings, and was not seen to reach one of them")
    else:
        yield verified(scan, f"every token id of {how_many(run, scan)} is below {size:,}", scan.counts.rows)


def _classes(run: Run, loader: Loader) -> Iterator[Outcome]:
    losses = consumer_of(run, loader).class_losses
    outputs, label = max(loss.classes for loss in losses), pl.col("label")
    is_wrong = ~label.is_between(0, outputs - 1) & ~label.is_in([loss.ignore for loss in losses])
    found = [
        (epoch, delivered(run, epoch).filter(is_wrong, columns=("rank", "pass_id", "batch", "sample", "label")))
        for epoch in loader.epochs
    ]
    if not (wrong := [(epoch, rows) for epoch, rows in found if len(rows)]):
        labels = [delivered(run, epoch) for epoch in loader.epochs]
        total = sum(map(len, labels))
        # A bundle keeps a label only if it is out of range.
        known = total if run.is_redacted else sum(own.total(label.is_not_null()) for own in labels)
        yield Verified(f"every class label is below {outputs:,}", loader.name, known, total)
        return
    rows = pl.concat(rows for _, rows in wrong)
    rank, _, batch, _, value = rows.row(0)
    example = "" if run.is_redacted else f", such as {value}"
    count = rows["sample"].n_unique() if rows["sample"][0] >= 0 else len(rows)
    yield Finding(
        f"{count_of(count, 'sample')} {agree(count, 'has', 'have')} a class that the model's "
        f"{count_of(outputs, 'output')} cannot give{example}",
        severity="error" if _ended_run(run, Pieces.holding(run.workers, rows)) else "note",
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

    Token ids, padding included, against the embedding that they reach, and labels against the number of classes and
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
    for loader in used_loaders(run):
        has_tokens, has_classes = scan_of(run, loader) is not None, bool(consumer_of(run, loader).class_losses)
        has_labels = any(use.structure.class_label for use in structures_of(run, loader))
        if (has_tokens or has_labels) and run.is_redacted and not ranges_matter(run):
            yield Skipped(NEEDS_VALUES, loader.name)
            continue
        if has_tokens or not has_classes or unread_tokens(run, loader):
            yield from judge_loader(run, loader, _judge, reads_ids=True, reads_labels=False)
        if has_classes:
            yield from _classes(run, loader)

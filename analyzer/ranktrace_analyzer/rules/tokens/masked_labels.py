from collections.abc import Iterator

import numpy as np
import polars as pl

from ranktrace.format.tables import CHOSEN, DECODER, REJECTED
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import KEY, Scan, shows
from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Finding, Outcome, Verified
from ranktrace_analyzer.findings.wording import count_of, percent
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import Offenders, how_many, no_tokens, of_loader, skipped

_PLACE = ("rank", "pass_id", "batch")
_EMPTY = "{} had no target at all, so a mean loss there is NaN or 0"
_SIGNS = (Sign.NO_TARGET, Sign.NO_TARGET_AT_EDGE, Sign.NO_TARGET_IN_DOCUMENT)


def _without_target(scan: Scan) -> pl.DataFrame:
    signs = [Sign.NO_TARGET] if scan.chunked else [Sign.NO_TARGET, Sign.NO_TARGET_AT_EDGE]
    # Where many lack a target, EOS ends prompts too.
    if scan.chunked and 4 * scan.sums[Sign.NO_TARGET_IN_DOCUMENT.name] < scan.sums["documents"]:
        signs.append(Sign.NO_TARGET_IN_DOCUMENT)
    rows = scan.showing(*signs).filter(~pl.col("side").is_in([CHOSEN, REJECTED]))
    if len(rows) and scan.sums["unplaced"]:
        # A filler row is a masked copy of another row of its batch.
        trained = scan.rows.filter(pl.col("targets") > 0, slot=-1)
        copies = rows.filter(targets=0).join(trained, [*_PLACE, "slot", "digest"], "semi")
        rows = rows.join(copies, KEY, "anti", maintain_order="left")
    return rows


def _causes(scan: Scan) -> list[tuple[pl.Expr, str, str]]:
    """Which rows, why, and what to change. A row has the first cause that fits."""
    cut = scan.capped & ~pl.lit(scan.chunked)
    return [
        (shows(Sign.UNKNOWN_ROLE), "the masker does not know their roles", "rename the roles before masking"),
        (
            shows(Sign.REPLY_MISSED),
            "a reply is there, but the masker missed it",
            "look for the reply's header in the tokens as they are in context, or mask with the template's own spans",
        ),
        (
            pl.lit(scan.chunked and scan.sums["targets"] > 0) & (pl.col("targets") == 0),
            f"a masked prompt fills all {scan.cap:,} tokens",
            "drop or shorten prompts that are longer than a pack, or drop packs with no target",
        ),
        (
            cut
            & (
                shows(Sign.NO_REPLY)
                | pl.lit(not scan.sums["turns"] and scan.sums["targets"] > 0 and scan.rows_at_cap > 1)
            ),
            f"truncation at {scan.cut_length:,} tokens leaves only the prompt",
            "raise the length limit, cut the prompt instead of the reply, or drop these samples",
        ),
        (shows(Sign.NO_REPLY), "there is no reply", "drop conversations with no reply, or add one"),
        (pl.lit(True), "every label is masked", "mend the code that masks labels, or drop these samples"),
    ]


def _findings(run: Run, scan: Scan, rows: pl.DataFrame) -> Iterator[Finding]:
    empty = _empty_batches(scan).select(_begins_batch().sum()).item()
    for number, (fits, why, advice) in enumerate(_causes(scan)):
        offenders, rows = Offenders(run, scan, rows.filter(fits)), rows.filter(~fits)
        if not offenders:
            continue
        in_part = bool((offenders.rows["targets"] > 0).any())
        verbs = ("holds a sample with", "hold a sample with") if in_part else ("has", "have")
        notes, empty = [_EMPTY.format(count_of(empty, "batch"))] * (empty > 0), 0
        follows = ["role-unknown"] if number == 0 else ["pack-boundary"] * in_part
        # Their labels are there, but in the padding.
        follows += ["padding-trained"] * offenders.all_show(Sign.PADDING_TRAINED) * scan.slips_into_padding
        yield offenders.finding(
            f"{offenders.subject(*verbs)} no target: {why}",
            offenders.excerpt("no label here is trained", Sign.REPLY_MISSED, *_SIGNS),
            notes=notes,
            help=advice,
            follows=tuple(follows),
        )


def _begins_batch() -> pl.Expr:
    return pl.any_horizontal(pl.col(_PLACE).diff() != 0).fill_null(True)


def _empty_batches(scan: Scan) -> pl.DataFrame:
    """The rows of batches that have labels and no target. A batch's rows are neighbours."""
    rows = scan.rows.select(*KEY, "length", "targets").filter(pl.col("targets") >= 0)
    batch = np.cumsum(rows.select(_begins_batch()).to_series().to_numpy())
    trained = np.bincount(batch, rows["targets"].to_numpy())
    return rows.filter(pl.Series(trained[batch] == 0), pl.col("length") > 0)


def _verified(run: Run, scan: Scan) -> Verified:
    share = percent(scan.sums["targets"], scan.sums["labelled tokens"])
    if not scan.labelling.generative:
        return Verified(f"every batch has targets ({share} of positions){of_loader(run, scan)}")
    least = scan.rows.select(pl.col("targets").filter(pl.col("targets") > 0).min()).item() or 0
    return Verified(
        f"labels are not all masked: all {how_many(run, scan)} have targets "
        f"({share} of positions, at least {least:,} a {scan.noun}){of_loader(run, scan)}"
    )


@rule
def masked_labels(run: Run) -> Iterator[Outcome]:
    """A sample, a pack or a whole batch has nothing to train on.

    ## What it checks

    Labels are turned into targets first: with aligned labels, nothing predicts a sample's first token. Every sample
    must then have a target, inside packs too. In masked LM and token classification, every batch must have one.

    ## Usual causes

    - The length limit cuts the sample before its reply.
    - The masker searches for a marker that is tokenized differently in context, or that is another model's.
    - The conversation has no reply.
    - A prompt is longer than a pack.

    ## How to fix it

    The finding names the cause. Raise the limit or cut the prompt, mask with the template's own spans, or drop the
    samples. torch prints only three values from each end of a long tensor, so labels that print as -100 may be fine.

    ## What it leaves alone

    A prompt that is masked, however long; a short row that drew no mask in masked LM; context-parallel shards; filler
    rows; a piece of a sample that packing cut. `identical-pair` judges preference pairs.
    """
    yield from no_tokens(run)
    for scan in scans(run):
        if scan.labelling.convention == "no labels":
            yield skipped(scan, "delivers no labels or loss mask; make them in the dataset or the collator")
        elif scan.sliced:
            yield skipped(scan, "delivers context-parallel slices, which need not have targets")
        elif scan.labelling.convention == "unknown" and scan.rows["side"].max() == DECODER:
            yield skipped(scan, "has labels that do not line up with its tokens")
        elif scan.labelling.generative and len(rows := _without_target(scan)):
            yield from _findings(run, scan, rows)
        elif not scan.labelling.generative and (offenders := Offenders(run, scan, _empty_batches(scan))):
            yield offenders.finding(
                f"{offenders.subject('is in a batch', 'are in batches')} with no target at all",
                offenders.excerpt("no label in its batch is trained"),
                severity="warning",
                help="a mean loss over no targets is NaN: use larger batches, or skip such a batch",
            )
        elif not (scan.labelling.pairs and len(scan.showing(Sign.NO_TARGET))):
            yield _verified(run, scan)

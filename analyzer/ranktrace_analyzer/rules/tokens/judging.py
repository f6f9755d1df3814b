"""Takes a rule on tokens through the loaders, and says for it what it cannot see."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ranktrace_analyzer.derived.loaders.epochs import Loader, used_loaders
from ranktrace_analyzer.derived.loaders.structures import structures_of
from ranktrace_analyzer.derived.tokens.scan import scan_of, scans
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.selectors import disobeyed, selectors
from ranktrace_analyzer.derived.tokens.unread import unread_tokens
from ranktrace_analyzer.findings.outcomes import Finding, Inapplicable, Outcome, Skipped, Verified
from ranktrace_analyzer.findings.wording import count_of
from ranktrace_analyzer.reading.run import Run

Judge = Callable[[Run, Scan], Iterator[Outcome]]


def skipped(scan: Scan, reason: str, remedy: str = "") -> Skipped:
    return Skipped(f"the {scan.loader.name} loader {reason}", scan.loader.name, remedy)


def inapplicable(scan: Scan, reason: str) -> Skipped:
    return Inapplicable(f"the {scan.loader.name} loader {reason}", scan.loader.name)


def verified(scan: Scan, statement: str, checked: int | None = None, **more: Any) -> Verified:
    """Of the scan's rows: by default, all whose labels could be read."""
    counts = scan.counts
    checked = counts.rows - counts.stale_rows if checked is None else checked
    return Verified(statement, scan.loader.name, checked, counts.rows, **more)


def without_turns(scan: Scan) -> Skipped:
    if scan.vocabulary.markers:
        return skipped(
            scan, "has no turn that the template's markers begin", "if prompts are joined by hand, see --role"
        )
    if scan.has_prompts:
        remedy = "name the markers, as in `--role user=USER: --role assistant=ASSISTANT:`"
        return skipped(scan, "masks prompts, and no chat template marks their turns", remedy)
    return inapplicable(scan, "has no turns that a chat template or --role marks")


def without_tokenizer(scan: Scan) -> Skipped:
    if scan.vocabulary.size is None:
        return skipped(scan, "was not seen to use a transformers tokenizer", "name its file with --tokenizer")
    return skipped(scan, "has ids or an embedding that do not fit the tokenizer", "name the right one with --tokenizer")


def without_labels(scan: Scan) -> Skipped:
    """For a rule on what is trained, where the batches do not say."""
    consumer = scan.consumer
    if scan.labelling.convention == "unknown":
        return skipped(scan, "has labels that do not line up with its tokens")
    if scan.labelling.convention != "no labels":
        return inapplicable(scan, "has no labels that ask for generated text")
    if scan.loader.phase != "train" or consumer.class_losses:
        return inapplicable(scan, "has no labels for its tokens")
    return skipped(scan, "delivers no labels or loss mask", "make them in the dataset or the collator, or see --field")


def without_tokens(run: Run, loader: Loader) -> Skipped:
    whose = f"the {loader.name} loader delivers no" if scans(run) else "no loader delivers"
    return unread_tokens(run, loader) or Inapplicable(f"{whose} token ids", loader.name)


def _as_far_as_the_loss_showed(run: Run, scan: Scan, outcome: Verified) -> Outcome:
    """What a batch selects is what is trained only if the loss obeys it."""
    if ignored := disobeyed(run, scan.loader):
        return skipped(scan, f"has a loss that scores more than `{ignored[0].path}` selects")
    consumer = scan.consumer
    if any(selector.overlaps for selector in selectors(run, scan.loader)):
        return outcome
    if consumer.losses and consumer.takes_labels_as_given:
        return outcome
    return dataclasses.replace(outcome, statement=f"{outcome.statement}, going by the batch alone")


def _doubting_masks(run: Run, scan: Scan, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    """A loss mask that nobody named is a guess, and so is passing over a field that may be one."""
    streams = [stream for use in structures_of(run, scan.loader) for stream in use.structure.streams]
    inferred = next((stream.loss_mask for stream in streams if stream.inferred_mask), None)
    unsure = next((stream.open_mask for stream in streams if stream.open_mask), None)
    for outcome in outcomes:
        if isinstance(outcome, Finding) and inferred:
            severity = "warning" if outcome.severity == "error" else outcome.severity
            note = f"`{inferred}` was taken for the loss mask; if it is none, check with `--field ignore={inferred}`"
            yield dataclasses.replace(outcome, severity=severity, notes=[*outcome.notes, note])
        elif isinstance(outcome, Verified) and unsure:
            remedy = f"give its role: `--field loss_mask={unsure}`, or `labels=` or `ignore=`"
            yield skipped(scan, f"has a field, `{unsure}`, that may decide what is trained", remedy)
        elif isinstance(outcome, Verified) and scan.loader.phase == "train":
            yield _as_far_as_the_loss_showed(run, scan, outcome)
        else:
            yield outcome


def judge_loader(run: Run, loader: Loader, judge: Judge, reads_ids: bool, reads_labels: bool) -> Iterator[Outcome]:
    scan = scan_of(run, loader)
    if scan is None:
        yield without_tokens(run, loader)
        return
    if unread := unread_tokens(run, loader):
        yield unread
    if reads_ids and (count := scan.counts.unread_rows):
        yield skipped(
            scan, f"has {count_of(count, 'row')} past the token cap", "record with a larger --max-size or --token-cap"
        )
        if count == scan.counts.rows:
            return
    yield from _doubting_masks(run, scan, judge(run, scan)) if reads_labels else judge(run, scan)


def judge_scans(run: Run, judge: Judge, *, reads_ids: bool = False, reads_labels: bool = False) -> Iterator[Outcome]:
    """`reads_ids`: it needs the token ids, and not only their counts. `reads_labels`: it judges what is trained."""
    for loader in used_loaders(run):
        yield from judge_loader(run, loader, judge, reads_ids, reads_labels)


def once_for_all_loaders(outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    """For a fault of the code that loaders share: where its `kind` shows again, the first finding gets a note."""
    firsts: dict[str, Finding] = {}
    for outcome in list(outcomes):
        first = firsts.setdefault(outcome.kind, outcome) if isinstance(outcome, Finding) else None
        if first is None or first is outcome or not isinstance(outcome, Finding):
            yield outcome
        else:
            how = "" if outcome.message == first.message else f": {outcome.message}"
            first.notes.append(f"so too in the {outcome.dataset} loader{how}")

from collections.abc import Iterator

from ranktrace_analyzer.derived.tokens.signs import Sign
from ranktrace_analyzer.findings.outcomes import Outcome, Verified
from ranktrace_analyzer.reading.run import Run
from ranktrace_analyzer.rules import rule
from ranktrace_analyzer.rules.tokens.faulty_rows import (
    NO_TOKENIZER,
    Offenders,
    how_many,
    of_loader,
    once_for_all_loaders,
    readable,
    skipped,
    unread,
)

_FAULTS = {
    Sign.TWO_STARTS: (
        ("starts", "start"),
        "with {} twice",
        "the template writes it and the tokenizer adds it again: tokenize with add_special_tokens=False",
    ),
    Sign.TWO_STOPS: (
        ("has", "have"),
        "a reply that ends with {} twice",
        "the template closes each reply itself: remove the token from the replies' text, and do not append it",
    ),
}


@rule
@once_for_all_loaders
def doubled_special_token(run: Run) -> Iterator[Outcome]:
    """A sample starts with BOS twice, or a reply ends with its terminator twice.

    ## What it checks

    The first two tokens of each sample, inside packs too, and the token after each reply's terminator. A model that
    is trained on two BOS is later prompted with one.

    ## Usual causes

    - Text from `apply_chat_template(tokenize=False)` is tokenized with special tokens added again.
    - Replies already end in EOS, or a trainer appends EOS after the template's own.

    ## How to fix it

    Tokenize rendered text with `add_special_tokens=False`, and leave the end of a reply to the template.

    ## What it leaves alone

    BOS before every turn or document; a tokenizer whose BOS is also EOS or pad; a tokenizer with no BOS; a terminator
    that is followed by a different EOS.
    """
    yield from unread(run)
    for scan in readable(run):
        # With no tokenizer, the model's BOS is believed only if the samples start with it.
        if not (scan.sums["turns"] or scan.fits_tokenizer or scan.sums["opened"] >= 0.9 * len(scan.rows)):
            yield skipped(scan, NO_TOKENIZER)
            continue
        for each, (verbs, text, advice) in _FAULTS.items():
            if offenders := Offenders(run, scan, scan.showing(each)):
                start, _ = offenders.marked(each) or (0, 0)
                token = scan.vocabulary.text_of(int(offenders.witness_rows.landmarks.tokens[start]))
                message = f"{offenders.subject(*verbs)} {text.format(token)}"
                yield offenders.finding(message, offenders.excerpt("twice", each), severity="warning", help=advice)
        if not len(scan.showing(*_FAULTS)):
            yield Verified(f"no BOS or terminator is doubled in {how_many(run, scan)}{of_loader(run, scan)}")

"""Rows as text, with their roles and trained tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from ranktrace.format.arrow import BARE
from ranktrace.format.events import TokenizerFile
from ranktrace.format.tables import BLANK
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.tokens.conventions import UNKNOWN_LABELLING, labellings
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary, load_tokenizer, vocabularies
from ranktrace_analyzer.findings.evidence import HIDDEN, Strip, Token
from ranktrace_analyzer.findings.roles import ROLE_NAMES
from ranktrace_analyzer.reading.run import Run, derived

_SIDES = ("", "chosen", "rejected", "decoder labels")
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_AROUND, _MOST_MARKED = 8, 12  # tokens shown on each side of a marked range, and at each end of a long one
_MOST_PARTS = 8  # an excerpt outlines a row with no more turns, or edges of trained spans, than this


@derived
def tokenizer_of(run: Run, vocabulary: Vocabulary) -> Any:
    """The job's tokenizer, if the trace holds it and it loads."""
    numbers = {(key[0], each.number) for key, each in vocabularies(run).items() if each == vocabulary}
    files = run.all(TokenizerFile) if vocabulary.size is not None else []
    text = next((event.json for event in files if (event.rank, event.id) in numbers), None)
    return None if text is None else load_tokenizer(text)


def decoder(run: Run, vocabulary: Vocabulary) -> Callable[[list[int]], list[str]]:
    """Gives the text of each of some neighbouring tokens."""
    tokenizer = tokenizer_of(run, vocabulary)

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=False)

    def texts(ids: list[int]) -> list[str]:
        found: list[str] = []
        # A token's text depends on the one before it, and a character may take several.
        context: list[int] = []
        pending: list[int] = []
        for token in ids:
            if token < 0 or tokenizer is None or tokenizer.id_to_token(token) is None:
                found.append(HIDDEN if token == BLANK else vocabulary.texts.get(str(token), f"[{token}]"))
                context, pending = [], []
                continue
            pending.append(token)
            text = decode(context + pending)[len(decode(context)) :]
            is_partial = text.endswith(_BROKEN) and len(pending) < 4
            found.append("" if is_partial else text)
            if not is_partial:
                context, pending = pending, []
        return found

    return texts


def fetch_rows(run: Run, rank: int, pass_id: int, **key: int) -> Iterator[Rows]:
    """Read some rows of one batch again, one at a time."""
    epoch = epoch_of_pass(run).get((rank, pass_id))
    labelling = labellings(run).get(epoch.loader) if epoch else None
    labelling = labelling or UNKNOWN_LABELLING
    vocabulary, found = vocabularies(run).get((rank, pass_id), Vocabulary()), False
    for chunk in run.processes[rank].chunks("sequences", BARE["sequences"].names) if rank in run.processes else ():
        frame = pl.DataFrame(chunk).filter(pass_id=pass_id, **key).with_columns(rank=rank)
        for at in range(len(frame)):
            yield Rows(frame[at], vocabulary, labelling)
        if found and not len(frame):  # the sides of a batch lie in one chunk, or in two that touch
            return
        found |= bool(len(frame))


def strip_of(
    run: Run, rows: Rows, title: str, marked: Sequence[tuple[int, int]] = (), shown: np.ndarray | None = None
) -> Strip:
    """One row. Each run of tokens that is blanked, or not among those `shown`, becomes one token."""
    if not rows.has_tokens:
        return Strip(title, [Token(HIDDEN, repeat=int(rows.offsets[-1]))], "its tokens are past the token cap")
    turns, texts = Turns(rows), decoder(run, rows.vocabulary)
    ids = rows.landmarks.tokens[: max(int(rows.end[0]), *(end for _, end in marked), 0)]
    trained, is_marked = rows.is_trained(np.arange(len(ids))), np.zeros(len(ids), bool)
    trained[rows.segment_start] &= not rows.labelling.causal
    for start, end in marked:
        is_marked[start:end] = True
    turn = np.full(len(ids), len(turns))
    names = [ROLE_NAMES[role] for role in turns.role.tolist()] + [""]
    for number, (header, limit) in enumerate(zip(turns.header.tolist(), turns.limit.tolist())):
        turn[header:limit] = number
    visible = ids if shown is None else np.where(shown[: len(ids)], ids, BLANK)
    hidden = visible == BLANK
    changes = np.ones(len(ids), bool)
    changes[1:] = ~(hidden[1:] & hidden[:-1]) | (np.diff(np.stack([trained, is_marked, turn])) != 0).any(0)
    if shown is not None and max(len(turns), len(rows.spans)) > _MOST_PARTS:  # what is not shown becomes one run
        changes[1:] &= shown[1 : len(ids)] | shown[: len(ids) - 1] | (is_marked[1:] != is_marked[:-1])
    starts = np.flatnonzero(changes)
    pieces = zip(texts(visible[starts].tolist()), starts.tolist(), np.diff(starts, append=len(ids)).tolist())
    tokens = [
        Token(
            text,
            names[turn[at]] if turn[at] == turn[at + size - 1] else "",
            bool(trained[at : at + size].any()),
            bool(is_marked[at]),
            size,
        )
        for text, at, size in pieces
    ]
    return Strip(title, tokens)


def excerpt(run: Run, rows: Rows, title: str, start: int, end: int) -> Strip:
    """The part of a row around one range, which is marked."""
    shown = np.zeros(len(rows.landmarks.tokens), bool)
    shown[: len(shown) if len(shown) <= 48 else 0] = True
    shown[max(start - _AROUND, 0) : min(start + _MOST_MARKED, end + _AROUND)] = True
    shown[max(end - _MOST_MARKED, start, 0) : end + _AROUND] = True
    return strip_of(run, rows, title, [(start, end)], shown)


def strips_of(run: Run, rank: int, pass_id: int, batch: int, slot: int) -> list[Strip]:
    """The whole text of one delivered sample: a strip for each side of a pair, or for an encoder and a decoder."""
    found = fetch_rows(run, rank, pass_id, batch=batch, slot=slot)
    return [strip_of(run, rows, _SIDES[rows.column("side")[0] % len(_SIDES)]) for rows in itertools.islice(found, 64)]

"""Rows as text, with their roles and trained tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ranktrace.format.arrow import BARE
from ranktrace.format.events import TokenizerFile
from ranktrace.format.tables import BLANK
from ranktrace_analyzer.derived.loaders.epochs import epoch_of_pass
from ranktrace_analyzer.derived.tokens.conventions import UNKNOWN_LABELLING, Labelling, labellings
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


def reading_of(run: Run, rank: int, pass_id: int) -> tuple[Vocabulary, Labelling]:
    epoch = epoch_of_pass(run).get((rank, pass_id))
    labelling = labellings(run).get(epoch.loader) if epoch else None
    return vocabularies(run).get((rank, pass_id), Vocabulary()), labelling or UNKNOWN_LABELLING


def fetch_rows(run: Run, rank: int, pass_id: int, **key: int) -> Iterator[Rows]:
    """Read some rows of one batch again, one at a time."""
    (vocabulary, labelling), found = reading_of(run, rank, pass_id), False
    for chunk in run.processes[rank].chunks("sequences", BARE["sequences"].names) if rank in run.processes else ():
        frame = pl.DataFrame(chunk).filter(pass_id=pass_id, **key).with_columns(rank=rank)
        for at in range(len(frame)):
            yield Rows(frame[at], vocabulary, labelling)
        if found and not len(frame):  # the sides of a batch lie in one chunk, or in two that touch
            return
        found |= bool(len(frame))


class Parts(NamedTuple):
    """For each position of some rows: its id, whether it is trained, its turn, and whether it is at fault."""

    ids: np.ndarray
    trained: np.ndarray
    turn: np.ndarray
    is_marked: np.ndarray
    roles: list[str]  # of each turn; the last is for what lies in none

    def between(self, start: int, end: int) -> Parts:
        own = slice(start, end)
        return Parts(self.ids[own], self.trained[own], self.turn[own], self.is_marked[own], self.roles)

    def as_tokens(
        self, texts: Callable[[list[int]], list[str]], visible: np.ndarray, may_part: np.ndarray | bool = True
    ) -> list[Token]:
        """Each run of like tokens that are blank in `visible` becomes one. `may_part` holds between two positions."""
        hidden, differs = visible == BLANK, np.diff(np.stack([self.trained, self.is_marked, self.turn])) != 0
        changes = np.ones(len(visible), bool)
        changes[1:] = (~(hidden[1:] & hidden[:-1]) | differs.any(0)) & may_part
        starts = np.flatnonzero(changes)
        sizes = np.diff(starts, append=len(visible))
        turns = np.where(self.turn[starts] == self.turn[starts + sizes - 1], self.turn[starts], -1)
        roles = [self.roles[turn] for turn in turns]
        trained, marked = np.logical_or.reduceat(self.trained, starts).tolist(), self.is_marked[starts].tolist()
        return list(map(Token, texts(visible[starts].tolist()), roles, trained, marked, sizes.tolist()))


def parts_of(rows: Rows) -> Parts:
    """Of rows that have their tokens."""
    turns, ids = Turns(rows), rows.landmarks.tokens
    trained = rows.is_trained(np.arange(len(ids)))
    trained[rows.segment_start] &= not rows.labelling.causal
    turn = np.full(len(ids), len(turns))
    for number, (header, limit) in enumerate(zip(turns.header.tolist(), turns.limit.tolist())):
        turn[header:limit] = number
    roles = [ROLE_NAMES[role] for role in turns.role.tolist()]
    return Parts(ids, trained, turn, np.zeros(len(ids), bool), [*roles, ""])


def unread_strip(title: str, size: int) -> Strip:
    return Strip(title, [Token(HIDDEN, repeat=size)], "its tokens are past the token cap")


def side_of(rows: Rows, row: int = 0) -> str:
    return _SIDES[rows.column("side")[row] % len(_SIDES)]


def strip_of(
    run: Run, rows: Rows, title: str, marked: Sequence[tuple[int, int]] = (), shown: np.ndarray | None = None
) -> Strip:
    """One row. Each run of tokens that is blanked, or not among those `shown`, becomes one token."""
    if not rows.has_tokens:
        return unread_strip(title, int(rows.offsets[-1]))
    row = parts_of(rows).between(0, max(int(rows.end[0]), *(end for _, end in marked), 0))
    texts = decoder(run, rows.vocabulary)
    for start, end in marked:
        row.is_marked[start:end] = True
    if shown is None:
        return Strip(title, row.as_tokens(texts, row.ids))
    shown = shown[: len(row.ids)]
    is_outlined = max(len(row.roles) - 1, len(rows.spans)) <= _MOST_PARTS  # or else what is not shown becomes one run
    may_part = is_outlined | shown[1:] | shown[:-1] | np.diff(row.is_marked)
    return Strip(title, row.as_tokens(texts, np.where(shown, row.ids, BLANK), may_part))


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
    return [strip_of(run, rows, side_of(rows)) for rows in itertools.islice(found, 64)]

"""Chooses the tokens that stay: those that the template or the tokenizer put there, and none that the text did.

An id alone does not tell. White space beside a header may be the text's own, a header may hold a speaker's name, and
a special id is a letter to a model that another tokenizer feeds.
"""

import re
from collections.abc import Iterator

import numpy as np

from ranktrace.format.tables import BLANK
from ranktrace_analyzer.derived.tokens.landmarks import spread
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.turns import Turns
from ranktrace_analyzer.derived.tokens.vocabulary import SPACE, SPECIAL
from ranktrace_analyzer.findings.roles import UNKNOWN

_LONGEST_GAP = 4  # tokens of white space that a template writes in one place
_VOTERS = 1024
_NO_WORD = re.compile(r"[<\[](?!unk).*[>\]]", re.IGNORECASE)

Kept = tuple[np.ndarray, np.ndarray | int]  # positions, and the ids to show there


def is_most(flags: np.ndarray) -> bool:
    return 2 * int(flags.sum()) > len(flags)


def is_tokenized(rows: Rows, embeddings: int | None) -> bool:
    """Whether the vocabulary's tokenizer seems to have made these ids."""
    return len(rows.landmarks.headers.start) > 0 or (rows.vocabulary.fits(embeddings) and not rows.holds_foreign_ids)


def _edges(rows: Rows) -> Iterator[Kept]:
    """A special id is taken for one only at an edge where at least half of the rows have one."""
    tokens, vocabulary = rows.landmarks.tokens, rows.vocabulary
    is_long = np.diff(rows.offsets) > 2
    first, last = rows.start[is_long], rows.offsets[1:][is_long] - 1
    for edge in (first, last):
        is_special = vocabulary.kinds(tokens[edge]) & SPECIAL != 0
        if not is_most(~is_special):
            yield edge[is_special], tokens[edge[is_special]]
    if vocabulary.bos is not None and is_most(opens := tokens[first] == vocabulary.bos):
        yield first[opens & (tokens[first + 1] == vocabulary.bos)] + 1, vocabulary.bos


def _special_places(rows: Rows) -> np.ndarray:
    places, vocabulary = rows.landmarks.where(SPECIAL), rows.vocabulary
    pad = vocabulary.pad
    if pad is None or pad in vocabulary.stops or _NO_WORD.fullmatch(vocabulary.text_of(pad)):
        return places
    # This pad token is also a word, such as `!` or `<unk>`. It is padding only at the end of a row.
    tails = (rows.offsets[1:] - rows.column("constant_tail"))[rows.landmarks.row_of(places)]
    return places[(rows.landmarks.tokens[places] != pad) | (places >= tails)]


def _usual_spaces(rows: Rows, places: np.ndarray, is_edge: np.ndarray, most: int) -> Iterator[Kept]:
    """White space at some like places is the template's if most of them have it. All then show the commonest id."""
    tokens = rows.landmarks.tokens
    for _ in range(most):
        places = places[~is_edge[places]]
        is_space = rows.landmarks.are(places, SPACE)
        if not is_most(is_space):
            return
        places = places[is_space]
        ids, counts = np.unique(tokens[places[:_VOTERS]], return_counts=True)
        yield places, int(ids[counts.argmax()])
        places = places + 1


def _spaces(rows: Rows, special: np.ndarray) -> Iterator[Kept]:
    marks, (start, end, role) = rows.landmarks, rows.landmarks.headers
    if not rows.vocabulary.markers:
        return
    is_edge = np.zeros(len(marks.tokens) + 1, bool)
    is_edge[rows.offsets] = True
    ids = marks.tokens[special]
    for token in np.unique(ids[:: len(ids) // (16 * _VOTERS) + 1]):
        yield from _usual_spaces(rows, special[ids == token] + 1, is_edge, _LONGEST_GAP)
    # A role may have several headers, as a question has after a system prompt and after a reply.
    kind = marks.tokens[end - 1].astype(np.int64) << 8 | role
    for own in (kind == each for each in np.unique(kind)):
        yield from _usual_spaces(rows, end[own], is_edge, _LONGEST_GAP)
        starts = start[own]
        yield from _usual_spaces(rows, starts[~is_edge[starts]] - 1, is_edge, 1)

    # A mask that begins after a reply's own white space shows that already.
    words = marks.skip(end, rows.offsets[marks.row_of(start) + 1], SPECIAL | SPACE)
    is_trained = rows.is_trained(words)
    leads = spread(end[is_trained], words[is_trained])
    leads = leads[marks.are(leads, SPACE) & ~rows.is_trained(leads)]
    yield leads, min(rows.vocabulary.spaces, default=BLANK)

    # So does the finding on a reply that holds nothing else.
    turns = Turns(rows)
    replies = turns.replies[turns.closed[turns.replies]]
    replies = replies[turns.words(replies) >= turns.end[replies]]
    inside = spread(turns.name_end[replies], turns.end[replies])
    yield inside[marks.are(inside, SPACE)], min(rows.vocabulary.spaces, default=BLANK)


def _headers(rows: Rows) -> Iterator[Kept]:
    tokens, (start, end, role) = rows.landmarks.tokens, rows.landmarks.headers
    is_named = role != UNKNOWN
    unknown = np.flatnonzero(~is_named)
    # The template's made-up conversations taught a few foreign roles. Any other name is the data's.
    for marker in rows.vocabulary.markers if len(unknown) else ():
        alike = unknown[end[unknown] - start[unknown] == len(marker.ids)]
        is_named[alike] |= (tokens[start[alike, None] + np.arange(len(marker.ids))] == marker.ids).all(1)
    places = np.concatenate([spread(start[is_named], end[is_named]), start[~is_named], end[~is_named] - 1])
    yield places, tokens[places]


def blanked(rows: Rows, embeddings: int | None) -> np.ndarray:
    """The tokens of some rows, with all but the landmarks blanked."""
    tokens = rows.landmarks.tokens
    shown = np.full(len(tokens), BLANK, np.int32)
    if is_tokenized(rows, embeddings):
        special = _special_places(rows)
        # Later ones overwrite earlier ones.
        kept = [*reversed(list(_spaces(rows, special))), (special, tokens[special]), *_headers(rows)]
    else:
        kept = list(_edges(rows)) if len(tokens) else []
    kept.append((rows.landmarks.placeholders, tokens[rows.landmarks.placeholders]))
    for places, ids in kept:
        shown[places] = ids
    return shown

"""Reads role headers from the rows themselves, for a framework that has its own templates.

A header is a role's name inside punctuation, in most rows. So what a bundle keeps of it is no text of the data's.
"""

import itertools
import re
from collections import Counter, defaultdict

import numpy as np

from ranktrace.format.events import PassBegan, RoleMarker, Tokenizer
from ranktrace.format.tables import DECODER
from ranktrace_analyzer.derived.tokens.vocabulary import LONGEST_MARKER
from ranktrace_analyzer.findings.roles import ROLE_NAMES, role_named
from ranktrace_analyzer.interpreting.markers import Codec, block_tokens
from ranktrace_analyzer.reading.events import changed
from ranktrace_analyzer.reading.run import Run

SAMPLED_ROWS = 32
SAMPLED_TOKENS = 2048  # at each end of a row

_NAME = "(system|user|human|prompter|instruction|assistant|gpt|bot|model|response|observation|tool)"
_TAG = r"<\|?[a-z_]+\|?>"
_FORMS = (
    rf"[<\[][|\uff5c]?{_NAME}[|\uff5c]?[>\]]",  # <|user|>
    rf"{_TAG}{_NAME}(?:{_TAG}|(?=\n))",  # <|im_start|>user
    rf"#+ ?{_NAME}:",  # ### Instruction:
    rf"(?<![\w#])(?<!\w ){_NAME}:",  # USER:
    r"\[(/?inst)\]",
)
_HEADER = re.compile("|".join(_FORMS), re.IGNORECASE)
_INSTRUCTION_TAGS = {"inst": "user", "/inst": "assistant"}


def sampled_rows(run: Run, rank: int, tokenizer: int | None) -> list[list[int]]:
    """The first rows of one rank. With a `tokenizer`, only those of the passes that used it."""
    process = run.processes[rank]
    passes = {began.id for began in process.all(PassBegan) if tokenizer in (None, began.tokenizer)}
    rows: list[list[int]] = []
    for chunk in process.chunks("sequences", ["pass_id", "side", "tokens"]) if passes else ():
        for row in chunk[: 4 * SAMPLED_ROWS].to_pylist():
            if (ids := row["tokens"]) and row["pass_id"] in passes and row["side"] != DECODER and min(ids) >= 0:
                rows.append(ids[:SAMPLED_TOKENS] + ids[SAMPLED_TOKENS:][-SAMPLED_TOKENS:])
            if len(rows) == SAMPLED_ROWS:
                return rows
    return rows


def _holds(row: list[int], ids: list[int]) -> bool:
    return np.array(ids, np.int64).tobytes() in np.array(row, np.int64).tobytes()


def shows_markers(event: Tokenizer, rows: list[list[int]]) -> bool:
    """Whether some row holds the headers of two roles that the event knows, or most hold one."""
    roles = [{marker.role for marker in event.markers if _holds(row, marker.ids)} for row in rows]
    return any(len(own) > 1 for own in roles) or 2 * sum(map(bool, roles)) > len(rows)


def _headers(codec: Codec, row: list[int]) -> dict[tuple[int, ...], tuple[str, str]]:
    """The role and the text of each, by the tokens that lie wholly inside it."""
    pieces = list(map(codec.text_of, row))
    ends = list(itertools.accumulate(map(len, pieces)))
    text, found = "".join(pieces), {}
    for match in _HEADER.finditer(text):
        name = match[match.lastindex or 0].lower()
        first, last = np.searchsorted(ends, (match.start(), match.end()), "right").tolist()
        if text[ends[first] - len(pieces[first]) : match.start()].strip():
            first += 1
        if (
            last < len(row)
            and ends[last] - len(pieces[last]) < match.end()
            and text[match.end() : ends[last]].isspace()
        ):
            last += 1
        if 0 < last - first <= LONGEST_MARKER:
            ids = tuple(row[first:last])
            found[ids] = _INSTRUCTION_TAGS.get(name) or ROLE_NAMES[role_named(name)], match[0]
    return found


def _usual_markers(codec: Codec, rows: list[list[int]]) -> list[RoleMarker]:
    spellings: dict[tuple[str, str], Counter[tuple[int, ...]]] = defaultdict(Counter)
    rows_with: Counter[tuple[str, str]] = Counter()
    for row in rows:
        found = _headers(codec, row)
        rows_with.update(set(found.values()))
        for ids, header in found.items():
            spellings[header][ids] += 1
    usual = {role: text for (role, text), count in reversed(rows_with.most_common()) if 2 * count > len(rows)}
    if not {"user", "assistant"} <= usual.keys():
        return []
    # A rarer role counts if its header has the form of the user's.
    form = re.sub(_NAME, "", usual["user"], flags=re.IGNORECASE)
    alike = [header for header in rows_with if re.sub(_NAME, "", header[1], flags=re.IGNORECASE) == form]
    headers = dict.fromkeys([*usual.items(), *(header for header in alike if header[0] not in usual)])
    # A spelling that lost a token to the text beside it may be an ordinary word.
    return [
        RoleMarker(role, list(ids))
        for role, text in headers
        for ids, count in sorted(spellings[role, text].items())
        if 4 * count > rows_with[role, text] or "".join(map(codec.text_of, ids)).strip() == text
    ]


def with_row_markers(event: Tokenizer, codec: Codec, rows: list[list[int]]) -> Tokenizer:
    """The event as it is, unless most rows mark a question and a reply in some way of their own."""
    if not (markers := _usual_markers(codec, rows)):
        return event
    endings = {event.eos, event.terminator, *event.endings}
    last = Counter(token for row in rows for token in set(row[-2:]) & endings).most_common(1)
    terminator = last[0][0] if last and 2 * last[0][1] > len(rows) else None
    blank, blocks = codec.blank_tokens([]), block_tokens(codec.added)
    in_markers = {token for marker in markers for token in marker.ids}
    special = {*event.special, *itertools.chain(*blocks), *(in_markers & codec.added.keys()) - blank}
    special |= set() if terminator is None else {terminator}
    return changed(
        event,
        markers=markers,
        markers_from_rows=True,
        special=sorted(special),
        endings=sorted(set(event.endings) - special),
        blank=sorted(blank.union(event.blank)),
        blocks=blocks,
        terminator=terminator,
        turn_ends=[],
        call=None,
        frame=None,
        texts={str(token): codec.text_of(token) for token in sorted(special | blank | in_markers)} | event.texts,
    )

"""Finds a loss mask that starts one token late where no template marks the turns, by what the prompts have in common.

Every prompt then closes with one separator, and after it with a word of its own, from which the targets go on.
"""

import itertools
from collections import Counter

import numpy as np

from ranktrace.format.events import LateAnswers
from ranktrace_analyzer.derived.loaders.epochs import training_loaders
from ranktrace_analyzer.derived.loaders.passes import Pass
from ranktrace_analyzer.derived.tokens.conventions import labellings
from ranktrace_analyzer.derived.tokens.rows import Rows
from ranktrace_analyzer.derived.tokens.strips import decoder, fetch_rows
from ranktrace_analyzer.reading.run import Run

EXAMINED_ROWS = 64
FEWEST_PROMPTS = 16  # fewer may share a token by chance


def _has_prompt(row: Rows) -> bool:
    return bool(row.has_tokens and len(row.spans) and 2 < row.spans[0] < row.end[0])


def _varies(values: np.ndarray) -> bool:
    return 2 * max(Counter(values.tolist()).values()) <= len(values)


def _is_separator(run: Run, row: Rows, token: int) -> bool:
    (text,) = decoder(run, row.vocabulary)([token])
    return token in row.vocabulary.special or text.rstrip(" ").endswith((":", "\n"))


def _late_answers(run: Run, each: Pass) -> LateAnswers | None:
    rows = list(filter(_has_prompt, itertools.islice(fetch_rows(run, each.rank, each.id), EXAMINED_ROWS)))
    if len({row.landmarks.tokens[: row.spans[0]].tobytes() for row in rows}) < FEWEST_PROMPTS:
        return None
    starts = np.array([row.spans[0] for row in rows])
    separators, masked, trained = np.array([row.landmarks.tokens[at - 2 : at + 1] for row, at in zip(rows, starts)]).T
    # A masked field at one fixed place, or before a separator that is trained, is part of the prompt.
    if np.ptp(separators) or not (_varies(starts) and _varies(masked) and _varies(trained)):
        return None
    if not rows[0].vocabulary.special.isdisjoint(masked.tolist()):  # a control code, such as a language's
        return None
    if not _is_separator(run, rows[0], int(separators[0])):
        return None
    found = LateAnswers(each.id, [(int(row.column("batch")[0]), int(row.column("row")[0])) for row in rows])
    found.time = each.info.time
    return found


def late_answers_in(run: Run) -> list[LateAnswers]:
    """Of each training loader's first pass on the first rank."""
    causal = (loader for loader in training_loaders(run) if (own := labellings(run).get(loader)) and own.causal)
    firsts = filter(None, (loader.epochs[0].passes.get(run.ranks[0]) for loader in causal))
    return [found for each in firsts if (found := _late_answers(run, each))]

"""Names the order that a result is in, and its cause."""

import numpy as np

from ranktrace_analyzer.derived.results.matching import Match

_WITH_IDS = "save sample ids with the predictions"
_RESTORE = f"gather sample ids too and sort the rows by them, or {_WITH_IDS}"
_MERGES = {
    "rank-major": ("in rank-major order", "all rows of one rank come before those of the next", _RESTORE),
    "batch-interleaved": ("in batch-interleaved order", "each step's batches were joined rank by rank", _RESTORE),
    "interleaved": ("interleaved row by row", "the ranks' rows take turns, but their samples do not", _RESTORE),
}


def first_misplaced(match: Match) -> int | None:
    """Repeats and gaps, which have their own rules, are passed over."""
    if match.pattern == "dataset" or (np.diff(match.keys) > 0).all():
        return None
    firsts = np.flatnonzero(~match.is_repeat)
    wrong = match.keys[firsts] != np.sort(match.keys[firsts])
    return int(firsts[wrong.argmax()]) if wrong.any() else None


def name_order(match: Match) -> tuple[str, str, str]:
    """The order's name, how it came about, and what to change."""
    rows, first = match.rows, match.rows.epoch.first
    samplers = [layer["kind"] for layer in first.info["chain"]]
    if first_misplaced(match) is None:
        return "in dataset order", "", ""
    if match.pattern == "other":
        return "reordered", "neither the loader nor a plain merge gives this order", _RESTORE
    if by_length := [kind for kind in samplers if any(word in kind for word in ("Length", "Bucket", "Sort"))]:
        return (
            "length-sorted",
            f"{by_length[0]} orders the evaluation",
            f"predict with a sequential sampler, or {_WITH_IDS}",
        )
    if first.shuffles:
        return (
            "shuffled",
            "the evaluation loader shuffles",
            f"pass shuffle=False to the loader or sampler, or {_WITH_IDS}",
        )
    if rows.collator_reorders and not rows.ascending:
        why = "the collator reorders its samples, as one does that makes length-sorted batches"
        return "reordered within each batch", why, f"undo the collator's order on each batch's outputs, or {_WITH_IDS}"
    if len(rows.shares) > 1 and rows.ascending and match.pattern in _MERGES:
        return _MERGES[match.pattern]
    return "in the sampler's order", "the sampler does not go through the dataset in order", _RESTORE

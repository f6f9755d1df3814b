"""Names the order that a result is in, and its cause."""

from typing import NamedTuple

from ranktrace_analyzer.derived.results.matching import Match, first_misplaced

_WITH_IDS = "save sample ids with the predictions"
_RESTORE = f"gather sample ids too and sort the rows by them, or {_WITH_IDS}"
_MERGES = {
    "rank-major": ("in rank-major order", "all rows of one rank come before those of the next", _RESTORE),
    "batch-interleaved": ("in batch-interleaved order", "each step's batches were joined rank by rank", _RESTORE),
    "interleaved": ("interleaved row by row", "the ranks' rows take turns, but their samples do not", _RESTORE),
}


class Disorder(NamedTuple):
    name: str
    why: str
    advice: str
    is_shuffle: bool = False


def name_order(match: Match) -> Disorder:
    rows, first = match.rows, match.rows.epoch.first
    samplers = [layer.kind for layer in first.info.chain]
    if first_misplaced(match) is None:
        return Disorder("in dataset order", "", "")
    if match.pattern == "other":
        return Disorder("reordered", "neither the loader nor a plain merge gives this order", _RESTORE)
    if by_length := [kind for kind in samplers if any(word in kind for word in ("Length", "Bucket", "Sort"))]:
        return Disorder(
            "length-sorted",
            f"{by_length[0]} orders the evaluation",
            f"predict with a sequential sampler, or {_WITH_IDS}",
        )
    if first.shuffles:
        return Disorder(
            "shuffled",
            "the evaluation loader shuffles",
            f"pass shuffle=False to the loader or sampler, or {_WITH_IDS}",
            is_shuffle=True,
        )
    if rows.collator_reorders and not rows.ascending:
        why = "the collator reorders its samples, as one does that makes length-sorted batches"
        return Disorder(
            "reordered within each batch", why, f"undo the collator's order on each batch's outputs, or {_WITH_IDS}"
        )
    if len(rows.shares) > 1 and rows.ascending and match.pattern in _MERGES:
        return Disorder(*_MERGES[match.pattern])
    return Disorder("in the sampler's order", "the sampler does not go through the dataset in order", _RESTORE)

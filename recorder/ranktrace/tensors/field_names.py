"""What the usual names of a batch's fields mean."""

import functools
import re

from ranktrace.tensors.containers import leaf_name

INTEGERS = ("int64", "int32", "int16", "uint16", "uint32")
STACKED_PAIR_MASK = "completion_mask"  # beside it, twice as many rows as samples are the two sides of pairs
_TOKEN_NAME = re.compile(r"(?!decoder|label|target|tgt)(\w*input_ids|\w*tokens?(_ids)?|ids|inputs?|text|src|source|x)")
_NAMES = {
    "ignored": r"token_type_ids|\w*special\w*|decoder_\w+|word_ids|\w*image\w*|\w*grid\w*|edge_index|\w*boxes",
    "shift_labels": r"shift(ed)?_labels",
    "loss_mask": r"\w*(loss|completion|assistant|label|response|reply|answer|train|target|action)s?_(mask|weight)s?",
    "labels": r"\w*labels?(_ids)?|\w*targets?(_ids|_tokens)?|tgt|y",
    "mask": r"\w*(attention|attn|att)(_mask)?",
    "positions": r"\w*position(s|_ids)?|pos(_ids)?|input_pos",
    "segments": r"seq_idx|(seq|sequence|doc|document|segment|pack|sample)_ids?|segments",
    "cu_seqlens": r"cu_seq_?lens(_q)?|cu_\w*lens",
    "lengths": r"(input_|seq_|src_|text_|token_)?(lengths?|lens?)",
}
_ROLE_BY_NAME = re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in _NAMES.items()))
# The usual names come first. The others mean a side only in the name of a field of ids.
_PAIRS = [
    ("chosen", "rejected"), ("accepted", "rejected"), ("preferred", "dispreferred"), ("win", "lose"),
    ("winner", "loser"), ("positive", "negative"), ("pos", "neg"), ("good", "bad"), ("w", "l"), ("j", "k"),
]  # fmt: skip
_SIDE_SUFFIX = re.compile(f"_({'|'.join(word for pair in _PAIRS for word in pair)})$")


def id_fields(given: str | None, is_stream: bool) -> tuple[str, ...]:
    """The fields that may name a sample. A stream has no index, so its own id is kept unasked."""
    if given:
        return (given,)
    return ("__key__", "id", "uid", "uuid", "sample_id") if is_stream else ()


@functools.lru_cache(256)
def names_tokens(path: str) -> bool:
    return bool(_TOKEN_NAME.fullmatch(leaf_name(path)))


@functools.lru_cache(256)
def role_by_name(path: str) -> str | None:
    name = leaf_name(path).lower()
    found = _ROLE_BY_NAME.fullmatch(name) or _ROLE_BY_NAME.fullmatch(_SIDE_SUFFIX.sub("", name))
    return found.lastgroup if found else None


@functools.lru_cache(256)
def sides_of(*paths: str) -> list[list[str]]:
    """The chosen and the rejected fields of a preference pair; nothing if these are not a pair's."""
    sides = [[path for path in paths if word in path] for word in _PAIRS[0]]
    if all(sides):
        return sides
    for pair in _PAIRS[1:]:
        sides = [[path for path in paths if word in re.split("[._]", path)] for word in pair]
        if all(any("input_ids" in path or "tokens" in path for path in side) for side in sides):
            return sides
    return []

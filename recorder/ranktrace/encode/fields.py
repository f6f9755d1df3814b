"""Decides which fields of a batch hold tokens, labels, masks and pack boundaries: by name, or else by value."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np

from ranktrace.format.tables import CHOSEN, DECODER, PLAIN, REJECTED
from ranktrace.tensors.containers import leaf_name
from ranktrace.tensors.snapshot import Snapshot

TOKEN_NAME = re.compile(r"(?!decoder|label|target|tgt)(\w*input_ids|\w*tokens?(_ids)?|ids|inputs?|text|src|source|x)")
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
_WEIGHS_LOSS = re.compile(r"mask|weight|loss|train|supervis")
_INTEGERS = ("int64", "int32", "int16", "uint16", "uint32")


@dataclass
class Stream:
    """One field of tokens, and the fields that go with it by role."""

    tokens: str
    side: int = PLAIN
    fields: dict[str, str] = field(default_factory=dict)
    undecided: bool = False  # a field's role could not be told from this batch


def _role_by_name(path: str) -> str | None:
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


def _is_matrix(snapshot: Snapshot) -> bool:
    return snapshot.has_array and len(snapshot.shape) == 2 and snapshot.dtype in _INTEGERS


def _are_next_tokens(values: np.ndarray, tokens: np.ndarray) -> bool:
    """Ones and zeros are labels all the same, where the alphabet has no other letter."""
    return values.shape[1] > 1 and bool(values.min() < values.max()) and np.array_equal(values[:, :-1], tokens[:, 1:])


def _role_by_value(path: str, values: np.ndarray, tokens: np.ndarray) -> str | None:
    if values.min() >= 0 and values.max() <= 1 and not _are_next_tokens(values, tokens):
        ones = values != 0
        if ones.all() or not ones.any():
            return None
        # Padding lies at the edge of a row and is one token throughout.
        at_edges = np.count_nonzero(np.diff(ones, axis=1), axis=1).max() <= 1
        for role, padding in (("mask", ~ones), ("padding_mask", ones)):
            if at_edges and np.ptp(tokens[padding]) == 0:
                return role
        may_weigh = _WEIGHS_LOSS.search(path) or leaf_name(path).isdecimal() or values.dtype.kind in "fb"
        return "maybe_loss_mask" if may_weigh else "ignored"
    if values.dtype.kind != "i":
        return "ignored"
    kept = values > 0
    same, following = (values == tokens)[kept].sum(), (values[:, :-1] == tokens[:, 1:])[kept[:, :-1]].sum()
    if values.min() < 0 or 2 * max(same, following) > kept.sum():
        return "labels"
    steps = np.diff(values, axis=1)
    if ((steps == 1) | (values[:, 1:] <= 2)).all() and (steps == 1).mean() > 0.5:
        return "positions"
    if ((steps == 0) | (steps == 1) | (values[:, 1:] == 0)).all():
        return "segments"
    return "ignored"


def _stream(tokens: str, side: int, fields: dict[str, Snapshot]) -> Stream:
    stream, shape = Stream(tokens, side), fields[tokens].shape
    unnamed = []
    for path, snapshot in fields.items():
        if path == tokens or not snapshot.has_array:
            continue
        role = _role_by_name(path)
        if role in ("cu_seqlens", "lengths"):
            if snapshot.dtype in _INTEGERS and (role == "cu_seqlens" or snapshot.shape == shape[:1]):
                stream.fields.setdefault(role, path)
        elif snapshot.shape == shape and role is None:
            unnamed.append(path)
        elif snapshot.shape == shape and role and (snapshot.dtype in _INTEGERS or role.endswith("mask")):
            stream.fields.setdefault(role, path)
    for path in unnamed:
        role = _role_by_value(path, fields[path].array(), fields[tokens].array()) if all(shape) else None
        stream.undecided |= role is None
        # A mask of all ones says that there is no padding, if it says anything.
        role = role or ("mask" if all(shape) and fields[path].array().all() else "ignored")
        stream.fields.setdefault(role, path)
    # In a tuple, ones and zeros beside labels that mask themselves are more likely token types than a loss mask.
    if path := stream.fields.pop("maybe_loss_mask", ""):
        labels = stream.fields.get("labels")
        if _WEIGHS_LOSS.search(path) or labels and fields[labels].array().min() >= 0:
            stream.fields.setdefault("loss_mask", path)
    stream.fields.pop("ignored", None)
    return stream


def _copies(labels: np.ndarray, tokens: np.ndarray) -> bool:
    """Whether labels are the start of each row of tokens, and so no decoder's."""
    if len(labels) != len(tokens) or not 1 < labels.shape[1] < tokens.shape[1]:
        return False
    return bool(
        (labels < 0).any() and (labels > 0).any() and ((labels == tokens[:, : labels.shape[1]]) | (labels < 0)).all()
    )


def find_streams(fields: dict[str, Snapshot], encoder_decoder: bool) -> list[Stream]:
    matrices = [path for path, snapshot in fields.items() if _is_matrix(snapshot) and _role_by_name(path) is None]
    pair = [
        _stream(tokens, side, {path: fields[path] for path in own})
        for side, own in zip((CHOSEN, REJECTED), sides_of(*fields))
        if (tokens := next((path for path in matrices if path in own), None))
    ]
    if len(pair) == 2:
        return pair
    named = [path for path in matrices if TOKEN_NAME.fullmatch(leaf_name(path))]
    # Integers that come after a float input, and have no telling name, are its targets.
    first_array = next((path for path, snapshot in fields.items() if len(snapshot.shape) > 1), None)
    tokens = named[0] if named else first_array if first_array in matrices else None
    if tokens is None:
        return []
    stream = _stream(tokens, PLAIN, fields)
    labels = next((path for path in fields if _is_matrix(fields[path]) and _role_by_name(path) == "labels"), None)
    has_decoder = encoder_decoder or any(leaf_name(path).startswith("decoder_") for path in fields)
    if labels is None or not has_decoder and fields[labels].shape == fields[tokens].shape:
        return [stream]
    stream.fields.pop("labels", None)
    mask = next((path for path in fields if leaf_name(path) == "decoder_attention_mask"), None)
    decoder_fields = {"mask": mask} if mask and fields[mask].shape == fields[labels].shape else {}
    if not has_decoder and _copies(fields[labels].array(), fields[tokens].array()):
        decoder_fields["copy_of"] = tokens
    return [stream, Stream(labels, DECODER, decoder_fields | {"labels": labels})]


def find_class_label(fields: dict[str, Snapshot]) -> str | None:
    vectors = [
        path for path, value in fields.items() if value.has_array and len(value.shape) == 1 and value.dtype in _INTEGERS
    ]
    named = [path for path in vectors if _role_by_name(path) == "labels" or "class" in path]
    return next(iter(named or [path for path in vectors if leaf_name(path).isdecimal()]), None)

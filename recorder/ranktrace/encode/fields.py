"""Guesses which fields of a batch hold tokens, labels, masks and pack boundaries: by name, or else by value.

The guess decides only how rows are stored. A field that might be labels or a loss mask, and was not taken for one, is
stored as *spare*, so that the analyzer or the user can choose it later.
"""

import re
from collections.abc import Mapping

import numpy as np

from ranktrace.format.events import TokenFields
from ranktrace.format.tables import CHOSEN, DECODER, PLAIN, REJECTED
from ranktrace.tensors.containers import leaf_name
from ranktrace.tensors.field_names import INTEGERS, names_tokens, role_by_name, sides_of
from ranktrace.tensors.snapshot import Snapshot

MOST_SPARE = 4
FEWEST_FLAT_TOKENS = 16  # fewer classes may follow one another by chance
_TARGETS = ("labels", "shift_labels", "loss_mask")
_POSITIVE = re.compile(r"(^|[._])pos(itive)?s?[._]")


def _is_matrix(snapshot: Snapshot) -> bool:
    return snapshot.has_array and len(snapshot.shape) == 2 and snapshot.dtype in INTEGERS


def are_next_tokens(labels: np.ndarray, tokens: np.ndarray) -> bool:
    """Of a flat row. Where two samples meet, or a label is ignored, they are not."""
    is_next = (labels[:-1] == tokens[1:]) & (labels[:-1] != tokens[:-1])
    return bool(len(tokens) >= FEWEST_FLAT_TOKENS and is_next.mean() > 0.5)


def _are_next_letters(values: np.ndarray, tokens: np.ndarray) -> bool:
    """Ones and zeros are labels all the same, where the alphabet has no other letter."""
    return values.shape[1] > 1 and bool(values.min() < values.max()) and np.array_equal(values[:, :-1], tokens[:, 1:])


def _role_by_value(values: np.ndarray, tokens: np.ndarray) -> str | None:
    """None where this batch does not tell. `spare_mask` and `spare_labels` are for what only may have the role."""
    if values.min() >= 0 and values.max() <= 1 and not _are_next_letters(values, tokens):
        ones = values != 0
        if ones.all() or not ones.any():
            return None
        # Padding lies at the edge of a row and is one token throughout.
        at_edges = np.count_nonzero(np.diff(ones, axis=1), axis=1).max() <= 1
        for role, padding in (("mask", ~ones), ("padding_mask", ones)):
            if at_edges and np.ptp(tokens[padding]) == 0:
                return role
        return "spare_mask"
    if values.dtype.kind != "i":  # weights may be above 1
        return "spare_mask" if values.min() == 0 else "ignored"
    kept = values > 0
    same, following = (values == tokens)[kept].sum(), (values[:, :-1] == tokens[:, 1:])[kept[:, :-1]].sum()
    if values.min() < 0 or 2 * max(same, following) > kept.sum():
        return "labels"
    steps = np.diff(values, axis=1)
    if ((steps == 1) | (values[:, 1:] <= 2)).all() and (steps == 1).mean() > 0.5:
        return "positions"
    if ((steps == 0) | (steps == 1) | (values[:, 1:] == 0)).all():
        return "segments"
    return "spare_labels"


def _are_bounds(value: Snapshot, size: int) -> bool:
    """Whether some integers rise from 0 to the size of a flat row, as `cu_seqlens` does."""
    if value.dtype not in INTEGERS or len(value.shape) != 1 or value.shape[0] < 2:
        return False
    bounds = value.array()
    return bool(bounds[0] == 0 and bounds[-1] == size and (np.diff(bounds) >= 0).all())


def _copies(field: Snapshot, tokens: Snapshot) -> bool:
    """Whether a field holds labels that are the start of each row of tokens, and so no decoder's."""
    if field.shape[0] != tokens.shape[0] or not 1 < field.shape[1] < tokens.shape[1]:
        return False
    labels = field.array()
    is_copy = (labels == tokens.array()[:, : labels.shape[1]]) | (labels < 0)
    return bool((labels < 0).any() and (labels > 0).any() and is_copy.all())


class Guess:
    """Of one batch. `given` holds the name of the field that the user gave each role."""

    def __init__(self, fields: dict[str, Snapshot], given: Mapping[str, str], encoder_decoder: bool) -> None:
        self.undecided = False  # some field's role could not be told from this batch
        stated = {path: role for role, name in given.items() for path in fields if name in (path, leaf_name(path))}
        # The user's come first, and so win.
        self._fields = {path: fields[path] for path in (*stated, *fields)}
        self._roles = {path: stated.get(path) or role_by_name(path) for path in fields}
        first = [path for path in fields if fields[path].shape[1:]][:1]
        self.streams = self._find_streams(encoder_decoder, first)

    def _stream(self, tokens: str, side: int, paths: list[str]) -> TokenFields:
        stream, shape = TokenFields(tokens, side), self._fields[tokens].shape
        for path in sorted(paths, key=lambda path: self._roles[path] is None):
            value, role = self._fields[path], self._roles[path]
            if path == tokens or not value.has_array:
                continue
            if role == "cu_seqlens" or (role == "lengths" and value.shape == shape[:1]):
                role = role if value.dtype in INTEGERS else None
            elif value.shape != shape:
                role = "cu_seqlens" if role is None and shape[0] == 1 and _are_bounds(value, shape[1]) else None
            elif role is None or not (value.dtype in INTEGERS or role.endswith(("mask", "ignore", "ignored"))):
                role = self._role_of_unnamed(value.array(), self._fields[tokens].array(), stream)
            self._assign(stream, role, path)
        return stream

    def _role_of_unnamed(self, values: np.ndarray, tokens: np.ndarray, stream: TokenFields) -> str | None:
        role = _role_by_value(values, tokens) if values.size else None
        if role is not None:
            return "spare_mask" if role == "mask" and stream.mask else role
        self.undecided = True
        # A mask of all ones says that there is no padding, if it says anything.
        return "mask" if values.size and values.all() and not stream.mask else "spare_mask"

    @staticmethod
    def _assign(stream: TokenFields, role: str | None, path: str) -> None:
        if role is not None and getattr(stream, role, "") is None:
            setattr(stream, role, path)
        elif role in ("labels", "spare_labels", "loss_mask", "spare_mask") and len(stream.spare) < MOST_SPARE:
            stream.spare.append(("labels" if role.endswith("labels") else "loss_mask", path))

    def _has_decoder(self, encoder_decoder: bool) -> bool:
        return encoder_decoder or any(leaf_name(path).startswith("decoder_") for path in self._fields)

    def _decoder(self, labels: str) -> TokenFields:
        fields, decoder = self._fields, TokenFields(labels, DECODER, labels=labels)
        mask = next((path for path in fields if leaf_name(path) == "decoder_attention_mask"), None)
        if mask and fields[mask].shape == fields[labels].shape:
            decoder.mask = mask
        return decoder

    def _towers(self, matrices: list[str]) -> list[TokenFields]:
        """Two texts that each have a mask of their own, and no labels, are both inputs."""
        fields, roles = self._fields, self._roles
        if any(roles[path] in _TARGETS and len(value.shape) > 1 for path, value in fields.items()):
            return []
        prefixes = [path.removesuffix("input_ids") for path in matrices if path.endswith(("_input_ids", ".input_ids"))]
        towers = []
        for side, prefix in zip((CHOSEN, REJECTED), (each for each in prefixes if f"{each}attention_mask" in fields)):
            towers.append(self._stream(f"{prefix}input_ids", side, [f"{prefix}attention_mask"]))
            towers[-1].tower = "first" if side == CHOSEN else "positive" if _POSITIVE.search(prefix) else "second"
        return (
            towers
            if len(towers) == 2 and fields[towers[0].tokens].shape[0] == fields[towers[1].tokens].shape[0]
            else []
        )

    def _find_streams(self, encoder_decoder: bool, first: list[str]) -> list[TokenFields]:
        fields, roles = self._fields, self._roles
        matrices = [path for path, value in fields.items() if _is_matrix(value) and roles[path] in (None, "tokens")]
        pair = [
            self._stream(tokens, side, own)
            for side, own in zip((CHOSEN, REJECTED), sides_of(*fields))
            if (tokens := next((path for path in matrices if path in own), None))
        ]
        if len(pair) == 2:
            return pair
        if (
            not self._has_decoder(encoder_decoder)
            and "tokens" not in roles.values()
            and (towers := self._towers(matrices))
        ):
            return towers
        # Integers that come after a float input, and have no telling name, are its targets.
        named = [path for path in matrices if roles[path] or names_tokens(path)]
        tokens = next((path for path in named + first if path in matrices), None)
        if tokens is None:  # the encoder of a speech or an image model is given no tokens
            labels = next((path for path in fields if roles[path] == "labels" and _is_matrix(fields[path])), None)
            return [self._decoder(labels)] if labels and self._has_decoder(encoder_decoder) else []
        stream = self._stream(tokens, PLAIN, list(fields))
        labels = next((path for path in fields if _is_matrix(fields[path]) and roles[path] == "labels"), None)
        labels = labels or next((path for path in matrices if _copies(fields[path], fields[tokens])), None)
        has_decoder = self._has_decoder(encoder_decoder)
        if labels is None or (not has_decoder and fields[labels].shape == fields[tokens].shape):
            return [stream]
        stream.labels, decoder = None, self._decoder(labels)
        if not has_decoder and _copies(fields[labels], fields[tokens]):
            decoder.copy_of = tokens
        return [stream, decoder]


def find_class_label(fields: dict[str, Snapshot]) -> str | None:
    vectors = [
        path for path, value in fields.items() if value.has_array and len(value.shape) == 1 and value.dtype in INTEGERS
    ]
    named = [path for path in vectors if role_by_name(path) == "labels" or "class" in path]
    return next(iter(named or [path for path in vectors if leaf_name(path).isdecimal()]), None)

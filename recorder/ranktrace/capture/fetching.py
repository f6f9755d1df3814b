"""What only a fetch can see: samples before they are collated. This also runs in loader workers."""

import array
import functools
import gc
import itertools
import marshal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ranktrace.capture.collated_rows import Place, locate
from ranktrace.capture.conversations import roles_in
from ranktrace.encode.fields import TOKEN_NAME, sides_of
from ranktrace.format.digest import BLOCK_WORDS, digest_bytes, digest_pieces, digest_text, flat_pieces
from ranktrace.runtime import state
from ranktrace.runtime.disguise import uncounted
from ranktrace.tensors.containers import MOST_FIELDS, flatten, leaf_name, mapping_of
from ranktrace.tensors.snapshot import dtype_name, host_bytes, is_plain

_MOST_NESTING = 8
_SEARCHED_BYTES = 2**22  # samples are not looked for in a larger field
_TRUSTED_AFTER, _CHECKED_EVERY = 32, 16
_MOST_MISSES = 8  # after so many batches in a row whose samples were not found, the collator evidently rewrites them


@dataclass
class Fetched:
    """Plain values only: this is pickled along with a worker's batch."""

    worker: int = -1
    count: int | None = None
    contents: list[int] | None = None  # set only where a collator of the job's own may hide the samples
    tags: list[int] | None = None
    ids: list[str | None] | None = None
    roles: list[str | None] | None = None
    paired: bool = False
    field: str | None = None  # the batch field in which the samples were found
    time_major: bool = False  # they were found in its columns
    places: list[Place | None] | None = None
    in_order: bool = False  # each sample has its own row, though it was not looked for
    exact: bool = False  # what the samples leave of that field is padding
    random: dict[str, tuple[int, bool]] | None = None
    failure: dict[str, Any] | None = None
    fault: tuple[str, str] | None = None  # where the recorder itself failed in a worker, and with what


def _is_readable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and is_plain(value)
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind != "O"


def _bytes_of(value: Any) -> bytes:
    return host_bytes(value) if isinstance(value, torch.Tensor) else value.tobytes()


def _as_array(value: Any) -> Any:
    """A tensor or an array that can be read, or a list of numbers as a collator would store it; otherwise None."""
    if type(value) is list and value and type(value[0]) in (int, float):
        try:
            code, dtype = ("q", np.int64) if type(value[0]) is int else ("f", np.float32)
            return np.frombuffer(array.array(code, value), dtype)
        except (TypeError, OverflowError):
            return None
    return value if _is_readable(value) else None


def _read_array(value: Any, room: int) -> tuple[int, bytes]:
    """An array's digest, and as many of its first bytes as there is `room` for."""
    if value.nbytes <= room:
        data = _bytes_of(value)
        return digest_bytes(data), data
    pieces = map(_bytes_of, flat_pieces(value.detach() if isinstance(value, torch.Tensor) else value, BLOCK_WORDS))
    first = next(pieces)
    return digest_pieces(itertools.chain([first], pieces)), first[: room // 16 * 16]


def _plain_bytes(value: Any) -> bytes | None:
    """The bytes of text, or of built-in containers; None for anything else, or for a container that holds itself."""
    if type(value) in (str, bytes) and len(value) > BLOCK_WORDS:
        return (digest_text(value) if type(value) is str else digest_bytes(value)).to_bytes(8, "little")
    try:
        if type(value) is not str:
            marshal.dumps(value)
            layer = [value]
            for _ in range(_MOST_NESTING):
                layer = gc.get_referents(*layer)
            if layer:
                return None
        # Later versions depend on reference counts. This one would follow a cycle until memory ran out.
        return marshal.dumps(value, 2)
    except ValueError:
        return None


@functools.lru_cache(256)
def _names_tokens(path: str) -> bool:
    return bool(TOKEN_NAME.fullmatch(leaf_name(path)))


def _fields_of(sample: Any) -> dict[str, Any]:
    # In a batch, a tuple of lists is one field with a list a sample. In a sample, each list is a field.
    if type(sample) is tuple and len(sample) < MOST_FIELDS and list in map(type, sample):
        sample = dict(enumerate(sample))
    return flatten(sample)[1]


def _digest_sample(fields: dict[str, Any], room: int) -> tuple[int, int, tuple[str, str, bytes] | None]:
    """A sample's content and tag digests, and the field most likely to reach the batch unchanged."""
    arrays, texts, scalars = [], [], []
    main = None
    opaque = False
    for path, value in fields.items():
        if type(value) in (int, float, bool, type(None)):
            scalars.append(value)
        elif (numbers := _as_array(value)) is not None:
            if numbers.ndim == 0:
                scalars.append(_bytes_of(numbers))
                continue
            digest, head = _read_array(numbers, room)
            arrays.append(digest)
            if main is None or (_names_tokens(path) and not _names_tokens(main[0])):
                main = (path, dtype_name(numbers.dtype), head)
        elif (text := _plain_bytes(value)) is not None:
            texts.append(text)
        else:
            opaque = True
    content, tag = (arrays, scalars + texts) if arrays else (texts, scalars) if texts else (scalars, [])
    # An image that cannot be read here may be all that tells two samples apart.
    content_digest = 0 if opaque or not content else digest_bytes(marshal.dumps(content, 2))
    return content_digest, digest_bytes(marshal.dumps(tag, 2)) if tag else 0, main


def _id_text(value: Any) -> str | None:
    if value is None or getattr(value, "is_cuda", False):  # reading it would wait for the device
        return None
    return str(value.tolist() if hasattr(value, "tolist") else value)


class WatchedCollator:
    """Stands in for a fetcher's collate function, and notes the samples that it is given."""

    def __init__(self, collate: Callable[[Any], Any], batched: bool, id_field: str | None) -> None:
        self._collate, self._batched, self._id_field = collate, batched, id_field
        self._stacks = collate is torch.utils.data.default_collate or not batched
        self._may_converse = True
        self._misses = 0
        self._in_order = 0  # batches in a row whose samples each had their own row, under a mask
        self._field = ""

    @uncounted
    def __call__(self, samples: Any) -> Any:
        fetched = state.thread.fetched
        mains = state.attempt(self._read_samples, samples, fetched) if fetched else None
        batch = self._collate(samples)
        if mains:
            state.attempt(self._find_samples, mains, batch, fetched)
        return batch

    def _read_samples(self, samples: Any, fetched: Fetched) -> list[Any] | None:
        if not self._batched or type(samples) is not list:
            return None
        fetched.count = len(samples)
        if self._may_converse:
            roles = [roles_in(sample) for sample in samples]
            self._may_converse = any(roles)
            fetched.roles = roles if self._may_converse else None
        if self._stacks or not samples:
            return None
        flat = [_fields_of(sample) for sample in samples]
        fetched.contents, fetched.tags, mains = [], [], []
        spare = _SEARCHED_BYTES
        for fields in flat:
            # Samples that are larger in all than a batch that is searched can only be in it truncated, one to a row.
            content, tag, main = _digest_sample(fields, max(spare, _SEARCHED_BYTES // len(flat), 16))
            spare -= len(main[2]) if main else 0
            fetched.contents.append(content)
            fetched.tags.append(tag)
            mains.append(main)
        fetched.paired = bool(sides_of(*flat[0]))
        if self._id_field in flat[0]:
            fetched.ids = [_id_text(fields.get(self._id_field)) for fields in flat]
        return None if fetched.paired or self._misses >= _MOST_MISSES or not any(mains) else mains

    def _find_samples(self, mains: list[Any], batch: Any, fetched: Fetched) -> None:
        if self._keeps_order(batch, len(mains)):
            fetched.in_order = True
            return
        path, dtype, _ = next(filter(None, mains))
        fields, needles = flatten(batch, len(mains))[1], [main and main[2] for main in mains]
        self._misses, in_order, self._in_order = self._misses + 1, self._in_order, 0
        for name in sorted(fields, key=lambda name: leaf_name(name) != leaf_name(path))[:4]:
            value = fields[name]
            if not _is_readable(value) or value.ndim < 2 or dtype_name(value.dtype) != dtype:
                continue
            for time_major in (False, True) if value.shape[1:] == (len(mains),) else (False,):
                rows = value.T if time_major else value
                data = _bytes_of(rows) if rows.nbytes <= _SEARCHED_BYTES else None
                if data and (located := locate(needles, data, len(rows), rows.itemsize)):
                    fetched.field, fetched.time_major, (fetched.places, fetched.exact) = name, time_major, located
                    self._misses, self._field = 0, name
                    own_rows = [place and place.row for place in fetched.places] == list(range(len(rows)))
                    padded_only = own_rows and not time_major and len(mains) > 1 and "attention_mask" in fields
                    self._in_order = (in_order + 1) * padded_only
                    return

    def _keeps_order(self, batch: Any, samples: int) -> bool:
        """A collator that has only ever padded is trusted while it gives a row a sample, and now and then checked."""
        if self._in_order < _TRUSTED_AFTER or self._in_order % _CHECKED_EVERY == 0:
            return False
        rows = getattr(dict.get(mapping_of(batch) or {}, self._field), "shape", ())[:1]
        self._in_order += 1
        return rows == (samples,)

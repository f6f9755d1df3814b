"""What only a fetch can see: samples before they are collated. This also runs in loader workers."""

import array
import functools
import gc
import marshal
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ranktrace.capture.collated_rows import locate
from ranktrace.capture.conversations import roles_in
from ranktrace.capture.datasets import is_stream
from ranktrace.capture.edits import Visits
from ranktrace.capture.large_fields import SideBySide
from ranktrace.capture.lookups import ListedRows, WatchedDataset
from ranktrace.encode.records import Fetched
from ranktrace.format.digest import BLOCK_WORDS, digest_bytes, digest_rows, digest_text, flat_pieces
from ranktrace.runtime import guard, state
from ranktrace.runtime.disguise import uncounted
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable
from ranktrace.tensors.containers import MOST_FIELDS, flatten, leaf_name, mapping_of
from ranktrace.tensors.contents import Parts, content_and_tag, digest_field, digest_tokens, parts_of
from ranktrace.tensors.field_names import INTEGERS, id_fields, role_by_name, sides_of
from ranktrace.tensors.snapshot import digest_object, dtype_name, host_bytes, is_plain, take

_STACKED_BYTES = 2**15  # a larger array is digested at once, and not together with those of the other samples
_MOST_NESTING = 8
_SEARCHED_BYTES = 2**22  # samples are not looked for in a larger field
_TRUSTED_AFTER, _CHECKED_EVERY = 32, 16
_MOST_MISSES = 8  # after so many batches in a row whose samples were not found, the collator evidently rewrites them


def _is_readable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and is_plain(value)
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf"


def _bytes_of(value: Any) -> bytes:
    return host_bytes(value) if isinstance(value, torch.Tensor) else value.tobytes()


def _as_array(value: Any) -> Any:
    """A list of numbers as a collator would store it; a tensor or an array as it is; otherwise None."""
    if type(value) is list and value and type(value[0]) in (int, float):
        try:
            code, dtype = ("q", np.int64) if type(value[0]) is int else ("f", np.float32)
            return np.frombuffer(array.array(code, value), dtype)
        except (TypeError, OverflowError):
            return None
    return value if _is_readable(value) else None


def _as_numpy(value: Any) -> Any:
    """Of a row of tokens, or its mask."""
    return take(value).array().ravel() if isinstance(value, torch.Tensor) else _as_array(value)


def _first_bytes(value: Any, room: int) -> bytes:
    if value.nbytes <= room:
        return _bytes_of(value)
    pieces = flat_pieces(value.detach() if isinstance(value, torch.Tensor) else value, BLOCK_WORDS)
    return _bytes_of(next(pieces))[: room // 16 * 16]


def _digest_plain(value: Any) -> int:
    """Of text, or of built-in containers; 0 for anything else, or for a container that holds itself."""
    if isinstance(value, (str, bytes)):
        return digest_text(value) if isinstance(value, str) else digest_bytes(value)
    try:
        marshal.dumps(value)
        layer = [value]
        for _ in range(_MOST_NESTING):
            layer = gc.get_referents(*layer)
        # Later versions depend on reference counts. This one would follow a cycle until memory ran out.
        return 0 if layer else digest_bytes(marshal.dumps(value, 2))
    except ValueError:
        return 0


def _fields_of(sample: Any) -> dict[str, Any]:
    # In a batch, a tuple of lists is one field with a list a sample. In a sample, each list is a field.
    if type(sample) is tuple and len(sample) < MOST_FIELDS and list in map(type, sample):
        sample = dict(enumerate(sample))
    return flatten(sample)[1]


def _form_of(value: Any) -> tuple[str, tuple[int, ...]]:
    """The type and shape that a value would have in a row of a batch."""
    if type(value) is list and value and type(value[0]) in (int, float):
        return "int64" if type(value[0]) is int else "float32", (len(value),)
    if type(value) in (float, bool) or (type(value) is int and abs(value) < 2**63):
        return type(value).__name__, ()
    return (dtype_name(value.dtype), tuple(value.shape)) if _is_readable(value) else ("str", ())


def _digest_values(parts: Parts, samples: list[dict[str, Any]], path: str) -> np.ndarray:
    """One field of some samples that are alike. 0 stands for a value that cannot be read."""
    values = [sample[path] for sample in samples]
    dtype, shape = _form_of(values[0])
    if not shape and dtype != "str":
        return digest_rows(np.array([value.item() if hasattr(value, "item") else value for value in values]))
    if path == parts.tokens:
        masks = [_as_numpy(sample[parts.mask]) if parts.mask else None for sample in samples]
        rows = list(map(_as_numpy, values))
        if all(row is not None for row in rows):
            return np.fromiter(map(digest_tokens, (row.ravel() for row in rows), masks), np.uint64)
    arrays = list(map(_as_array, values))
    if any(own is None for own in arrays):
        return np.fromiter((_digest_plain(value) or digest_object(value) for value in values), np.uint64)
    snapshots = [take(own[None], _STACKED_BYTES) for own in arrays]
    return digest_field(snapshots) if all(own.has_content for own in snapshots) else np.zeros(len(values), np.uint64)


def _digest_samples(samples: list[dict[str, Any]], fetched: Fetched) -> Parts:
    """Returns the parts of the first sample. It leaves each one's tokens as an array, which is slow to make twice."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for slot, sample in enumerate(samples):
        described = [(path, *_form_of(value)) for path, value in sample.items() if value is not None]
        parts = parts_of(described)
        alike[(parts, *[dtype for _, dtype, _ in described])].append(slot)
        if parts.tokens and (tokens := _as_array(sample[parts.tokens])) is not None:
            sample[parts.tokens] = tokens
    contents, tags = np.zeros((2, len(samples)), np.uint64)
    for (parts, *_), slots in alike.items():
        digests = functools.cache(functools.partial(_digest_values, parts, [samples[slot] for slot in slots]))
        content, tags[slots] = content_and_tag(parts, digests, len(slots))
        # An image that cannot be read here may be all that tells two samples apart.
        for path in parts.content + parts.tag:
            content = content * (digests(path) != 0)
        contents[slots] = content
    fetched.contents, fetched.tags = contents.tolist(), tags.tolist()
    return next(iter(alike))[0]


def _id_text(value: Any) -> str | None:
    if value is None or getattr(value, "is_cuda", False):  # reading it would wait for the device
        return None
    return str(value.tolist() if hasattr(value, "tolist") else value)


class _SampleVisits(SideTable[Visits]):
    """By dataset, since each epoch has a fetcher of its own."""

    def of(self, dataset: Any) -> Visits:
        return self.get(dataset) or self.set(dataset, Visits())


class WatchedCollator:
    """Stands in for a fetcher's collate function, and notes the samples that it is given."""

    def __init__(self, collate: Callable[[Any], Any], batched: bool, recording: Recording, dataset: Any) -> None:
        self._collate, self._batched = collate, batched
        self._id_fields = id_fields(recording.settings.id_field, is_stream(dataset))
        self._listed, self._visits = ListedRows.of(dataset), recording.notes(_SampleVisits).of(dataset)
        self.watched_dataset = WatchedDataset.of(dataset)
        self._stacks = collate is torch.utils.data.default_collate or not batched
        self._may_converse = self._may_be_large = True
        self._misses = 0
        self._in_order = 0  # batches in a row whose samples each had their own row, under a mask
        self._field = ""

    def expect(self, drawn: Any) -> None:
        """A fetch of these indices begins."""
        if type(drawn) is list and drawn:
            watched = self._visits.among(drawn) if type(drawn[0]) is int else ()
            state.thread.drawn = drawn, {index: self._visits.versions(index) for index in watched}

    @uncounted
    def __call__(self, samples: Any) -> Any:
        fetched = state.thread.fetched
        sought = guard.attempt(self._read_samples, samples, fetched) if fetched else None
        is_stacked = fetched and fetched.count and self._stacks and self._may_be_large
        digesting = guard.attempt(SideBySide.begin, samples) if is_stacked else None
        try:
            batch = self._collate(samples)
        finally:
            if digesting:
                guard.attempt(digesting.finish, fetched)
        self._may_be_large = bool(digesting)
        if sought:
            guard.attempt(self._find_samples, *sought, batch, fetched)
        return batch

    def _tied_to_indices(self, samples: list[Any], fetched: Fetched) -> list[Any]:
        """One sample for each index, where the sampler drew packs of them."""
        drawn, versions = state.thread.drawn or ([], {})
        if not drawn or len(drawn) != len(samples):
            return samples
        if type(drawn[0]) is int:
            if self._listed is not None:
                self._listed.note(drawn, samples, fetched)
            for index in filter(self._visits.watches, versions):
                slot = drawn.index(index)
                if (path := self._visits.edited(index, _fields_of(samples[slot]), versions[index])) is not None:
                    fetched.edited = slot, path
            return samples
        pairs = zip(drawn, samples)
        fetched.is_nested = not self._stacks and all(type(a) is type(b) is list and len(a) == len(b) for a, b in pairs)
        return [sample for pack in samples for sample in pack] if fetched.is_nested else samples

    def _read_samples(self, samples: Any, fetched: Fetched) -> tuple[str, str, list[bytes]] | None:
        """Gives what to look for in the batch: a field, its type, and each sample's bytes of it."""
        if not self._batched or type(samples) is not list:
            return None
        samples = self._tied_to_indices(samples, fetched)
        fetched.count = len(samples)
        if self._may_converse:
            roles = [roles_in(sample) for sample in samples]
            self._may_converse = any(roles)
            fetched.roles = roles if self._may_converse else None
        if self._stacks or not samples:
            return None
        flat = [_fields_of(sample) for sample in samples]
        parts = _digest_samples(flat, fetched)
        fetched.paired = bool(sides_of(*flat[0]))
        if id_field := next((name for name in self._id_fields if name in flat[0]), None):
            fetched.ids = [_id_text(fields.get(id_field)) for fields in flat]
        # The field that is most likely to reach the batch unchanged.
        path = parts.tokens or next((path for path, value in flat[0].items() if _form_of(value)[1]), None)
        if fetched.paired or self._misses >= _MOST_MISSES or path is None:
            return None
        needles, spare = [], _SEARCHED_BYTES
        for value in (_as_array(fields.get(path)) for fields in flat):
            # Samples that are larger in all than a batch that is searched can only be in it truncated, one to a row.
            needles.append(b"" if value is None else _first_bytes(value, max(spare, _SEARCHED_BYTES // len(flat), 16)))
            spare -= len(needles[-1])
        return path, _form_of(flat[0][path])[0], needles

    def _find_samples(self, path: str, dtype: str, needles: list[bytes], batch: Any, fetched: Fetched) -> None:
        if self._keeps_order(batch, len(needles)):
            fetched.in_order = True
            return
        fields = flatten(batch, len(needles))[1]
        self._misses, in_order, self._in_order = self._misses + 1, self._in_order, 0
        for name in sorted(fields, key=lambda name: leaf_name(name) != leaf_name(path))[:4]:
            value = fields[name]
            if not _is_readable(value) or dtype_name(value.dtype) != dtype or not 0 < value.nbytes <= _SEARCHED_BYTES:
                continue
            if value.ndim < (1 if dtype in INTEGERS else 2):
                continue
            for time_major in (False, True) if value.shape[1:] == (len(needles),) else (False,):
                rows = len(needles) if time_major else len(value) if value.ndim > 1 else 1
                if located := locate(needles, _bytes_of(value.T if time_major else value), rows, value.itemsize):
                    fetched.field, fetched.time_major, (fetched.places, fetched.exact) = name, time_major, located
                    self._misses, self._field = 0, name
                    own_rows = [place and place.row for place in fetched.places] == list(range(rows))
                    if own_rows and not time_major and len(needles) > 1 and "mask" in map(role_by_name, fields):
                        self._in_order = in_order + 1
                    return

    def _keeps_order(self, batch: Any, samples: int) -> bool:
        """A collator that has only ever padded is trusted while it gives a row a sample, and now and then checked."""
        if self._in_order < _TRUSTED_AFTER or self._in_order % _CHECKED_EVERY == 0:
            return False
        rows = getattr(dict.get(mapping_of(batch) or {}, self._field), "shape", ())[:1]
        self._in_order += 1
        return rows == (samples,)

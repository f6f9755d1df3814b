"""What only a fetch can see: samples before they are collated. This also runs in loader workers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ranktrace.capture.collated_rows import locate
from ranktrace.capture.conversations import roles_in
from ranktrace.capture.datasets import is_stream
from ranktrace.capture.edits import Visits
from ranktrace.capture.large_fields import SideBySide
from ranktrace.capture.lookups import ListedRows, WatchedDataset
from ranktrace.encode.records import Fetched
from ranktrace.format.digest import BLOCK_WORDS, flat_pieces
from ranktrace.runtime import guard, state
from ranktrace.runtime.disguise import uncounted
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.side_table import SideTable
from ranktrace.tensors.containers import flatten, leaf_name, mapping_of
from ranktrace.tensors.field_names import INTEGERS, id_fields, role_by_name, sides_of
from ranktrace.tensors.samples import (
    Sample,
    as_array,
    copy_lists,
    digest_samples,
    fields_of,
    form_of,
    is_readable,
    parts_of_sample,
)
from ranktrace.tensors.snapshot import dtype_name, host_bytes

_SEARCHED_BYTES = 2**22  # samples are not looked for in a larger field
_TRUSTED_AFTER, _CHECKED_EVERY = 32, 16
_MOST_MISSES = 8  # after so many batches in a row whose samples were not found, the collator evidently rewrites them


def _bytes_of(value: Any) -> bytes:
    return host_bytes(value) if isinstance(value, torch.Tensor) else value.tobytes()


def _first_bytes(value: Any, room: int) -> bytes:
    if value.nbytes <= room:
        return _bytes_of(value)
    pieces = flat_pieces(value.detach() if isinstance(value, torch.Tensor) else value, BLOCK_WORDS)
    return _bytes_of(next(pieces))[: room // 16 * 16]


class _Sought(NamedTuple):
    """The field that is most likely to reach the batch unchanged."""

    path: str
    dtype: str
    needles: list[bytes]  # each sample's bytes of it


def _sought_in(samples: list[Sample]) -> _Sought | None:
    first = samples[0]
    path = parts_of_sample(first)[0].tokens or next((path for path, own in first.items() if form_of(own)[1]), None)
    if path is None:
        return None
    needles, spare = [], _SEARCHED_BYTES
    for value in (as_array(fields.get(path)) for fields in samples):
        # Samples that are larger in all than a batch that is searched can only be in it truncated, one to a row.
        needles.append(b"" if value is None else _first_bytes(value, max(spare, _SEARCHED_BYTES // len(samples), 16)))
        spare -= len(needles[-1])
    return _Sought(path, form_of(first[path])[0], needles)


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

    def expect(self, dataset: Any, drawn: Any) -> None:
        """A fetch of these indices begins."""
        if type(drawn) is list and drawn:
            watched = self._visits.among(drawn) if type(drawn[0]) is int else []
            state.thread.drawn = drawn, {index: self._visits.versions(index) for index in watched}
            self._visits.arrays.before_fetch(dataset, watched)

    @uncounted
    def __call__(self, samples: Any) -> Any:
        fetched = state.thread.fetched
        sought = guard.attempt(self._read_samples, samples, fetched) if fetched else None
        may_be_large = self._may_be_large and fetched and fetched.is_stacked
        digesting = guard.attempt(SideBySide.begin, samples) if may_be_large else None
        try:
            batch = self._collate(samples)
        finally:
            if digesting:
                guard.attempt(digesting.finish, fetched)
        self._may_be_large = bool(digesting)
        if sought:
            guard.attempt(self._find_samples, sought, batch, fetched)
        return batch

    def _tied_to_indices(self, samples: list[Any], fetched: Fetched) -> list[Any]:
        """One sample for each index, where the sampler drew packs of them."""
        if state.thread.drawn is None:
            return samples
        drawn, versions = state.thread.drawn
        if len(drawn) != len(samples):
            return samples
        if type(drawn[0]) is int:
            if self._listed is not None:
                self._listed.note(drawn, samples, fetched)
            for index in filter(self._visits.watches, versions):
                slot = drawn.index(index)
                if (path := self._visits.edited(index, fields_of(samples[slot]), versions[index])) is not None:
                    fetched.edited = slot, path
            if (edit := self._visits.arrays.after_fetch()) is not None:
                fetched.edited = drawn.index(edit[0]), edit[1]
            return samples
        pairs = zip(drawn, samples)
        fetched.is_nested = not self._stacks and all(type(a) is type(b) is list and len(a) == len(b) for a, b in pairs)
        return [sample for pack in samples for sample in pack] if fetched.is_nested else samples

    def _read_samples(self, samples: Any, fetched: Fetched) -> _Sought | list[Sample] | None:
        """Gives what to look for in the batch, or copies of the samples from which that can still be made."""
        if not self._batched or type(samples) is not list:
            return None
        samples = self._tied_to_indices(samples, fetched)
        fetched.count, fetched.is_stacked = len(samples), self._stacks and bool(samples)
        if self._may_converse:
            roles = [roles_in(sample) for sample in samples]
            self._may_converse = any(roles)
            fetched.roles = roles if self._may_converse else None
        if self._stacks or not samples:
            return None
        flat, fetched.is_read = [fields_of(sample) for sample in samples], True
        # The writer digests the samples of many batches at once, for far less. A worker would have to send them.
        if fetched.worker < 0 and (size := copy_lists(flat)) is not None:
            fetched.copies, fetched.size = flat, size
        else:
            fetched.contents, fetched.tags = digest_samples(flat)
        fetched.paired = bool(sides_of(*flat[0]))
        for name in self._id_fields:
            if name in flat[0]:
                fetched.ids = [_id_text(fields.get(name)) for fields in flat]
                break
        if fetched.paired or self._misses >= _MOST_MISSES:
            return None
        return fetched.copies or _sought_in(flat)

    def _find_samples(self, sought: _Sought | list[Sample], batch: Any, fetched: Fetched) -> None:
        if self._keeps_order(batch, fetched.count):
            fetched.in_order = True
        elif found := _sought_in(sought) if isinstance(sought, list) else sought:
            self._locate(*found, batch, fetched)

    def _locate(self, path: str, dtype: str, needles: list[bytes], batch: Any, fetched: Fetched) -> None:
        fields = flatten(batch, len(needles))[1]
        self._misses, in_order, self._in_order = self._misses + 1, self._in_order, 0
        for name in sorted(fields, key=lambda name: leaf_name(name) != leaf_name(path))[:4]:
            value = fields[name]
            if not is_readable(value) or dtype_name(value.dtype) != dtype or not 0 < value.nbytes <= _SEARCHED_BYTES:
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

    def _keeps_order(self, batch: Any, samples: int | None) -> bool:
        """A collator that has only ever padded is trusted while it gives a row a sample, and now and then checked."""
        if self._in_order < _TRUSTED_AFTER or self._in_order % _CHECKED_EVERY == 0:
            return False
        rows = getattr(dict.get(mapping_of(batch) or {}, self._field), "shape", ())[:1]
        self._in_order += 1
        return rows == (samples,)

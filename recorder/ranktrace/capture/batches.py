"""Takes a snapshot of each field of a batch."""

import weakref
from typing import Any

import torch

from ranktrace.capture.large_fields import digested_earlier, is_large
from ranktrace.encode.records import Fetched, positions_of
from ranktrace.tensors.containers import flatten
from ranktrace.tensors.field_names import INTEGERS
from ranktrace.tensors.snapshot import MOST_ROWS, Digested, Snapshot, dtype_name, take

FIELD_BYTES = 256  # a guess at the Python objects of one snapshot
ROW_BYTES = 128  # and at the indices, digests and table rows of one sample
SMALL_BYTES = 2**16  # a field is always copied if it takes no more
BATCH_BYTES = 32 * 2**20  # of one batch that are copied; its other fields are digested at once


class Captured:
    """A snapshot of a batch, with what is known of its samples."""

    __slots__ = ("containers", "fetched", "fields", "indices", "on_device", "rows", "size", "tensors", "uncopied")

    def __init__(
        self, batch: Any, indices: Any = None, fetched: Fetched | None = None, needs_rows: bool = True
    ) -> None:
        """Without `needs_rows`, large fields are passed over if the samples were digested before they were collated."""
        if fetched is not None and fetched.is_nested and indices is not None:
            indices = [index for pack in indices for index in pack]
        # A batch sampler may reuse its list, and indices of any other kind are the job's own objects.
        is_usual = type(indices) is list and indices and type(indices[0]) is int
        self.indices = list(indices) if is_usual else positions_of(indices)
        self.fetched = fetched
        self.containers, values = flatten(batch, fetched.count if fetched and fetched.is_read else None)
        self.fields: dict[str, Snapshot] = {}
        self.uncopied: dict[str, Any] = {}  # the job's own matrices, on the host, which only blocks can be copied of
        self.size, self.on_device = fetched.size if fetched else 0, False
        self.rows = 1  # at least as many as it has samples
        for path, value in values.items():
            snapshot = digested_earlier(fetched, path, value) if fetched and fetched.digested else None
            if snapshot is None:
                if not needs_rows and fetched and fetched.is_read and is_large(value) and value.ndim > 2:
                    snapshot = Snapshot(tuple(value.shape), dtype_name(value.dtype))
                else:
                    snapshot = take(value, max(BATCH_BYTES - self.size, SMALL_BYTES))
            self.fields[path] = snapshot
            self.size += snapshot.size + FIELD_BYTES
            self.on_device |= not snapshot.ready()
            if snapshot.shape and snapshot.shape[0] > self.rows:
                self.rows = snapshot.shape[0]
            if type(snapshot) is Digested and len(snapshot.shape) == 2:
                self.uncopied[path] = value
        if len(values) > 1 and (self.uncopied or self.on_device):
            self._copy_masks(values)
        self.size += self.rows * ROW_BYTES if self.rows <= MOST_ROWS else 0
        self.tensors = tensor_refs(values)

    def _copy_masks(self, values: dict[str, Any]) -> None:
        """Long rows of floats are only digested, unless they have the shape of some tokens."""
        matrices = [own for own in self.fields.values() if own.has_array and len(own.shape) == 2]
        shapes = {own.shape for own in matrices if own.dtype in INTEGERS}
        for path, own in self.fields.items():
            if own.has_content and not own.has_array and own.shape in shapes:
                self.fields[path] = copy = take(values[path], max(BATCH_BYTES - self.size, SMALL_BYTES), is_mask=True)
                self.size += copy.size
                self.on_device |= not copy.ready()
                if copy.has_array:
                    self.uncopied.pop(path, None)


def tensor_refs(fields: dict[str, Any]) -> dict[str, Any]:
    return {path: weakref.ref(value) for path, value in fields.items() if isinstance(value, torch.Tensor)}

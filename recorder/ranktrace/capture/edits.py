"""Sees a stored tensor that is edited in place, by the counter of edits that torch keeps for autograd."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ranktrace.capture.stored_arrays import StoredArrays
from ranktrace.format.digest import digest_bytes
from ranktrace.tensors.snapshot import COPY_BYTES, host_bytes, is_plain

LOOKED_AT = 32  # samples or batches


class _Visit(NamedTuple):
    storage: weakref.ref[torch.Tensor]  # the tensor that it is a view of, or itself
    address: int
    version: int
    digest: int


def _visit(tensor: Any) -> _Visit | None:
    """None unless it has ever been edited."""
    if type(tensor) is not torch.Tensor or tensor.is_inference() or not tensor._version or tensor.requires_grad:
        return None
    if not tensor.is_cpu or not is_plain(tensor) or tensor.nbytes > COPY_BYTES:
        return None
    storage = weakref.ref(tensor if tensor._base is None else tensor._base)
    return _Visit(storage, tensor.data_ptr(), tensor._version, digest_bytes(host_bytes(tensor)))


class Visits:
    """The first few samples or batches, each under a key that is the same whenever it comes again."""

    def __init__(self) -> None:
        self.last: dict[Hashable, dict[str, _Visit]] = {}
        self.arrays = StoredArrays()

    def watches(self, key: Hashable) -> bool:
        return key in self.last or len(self.last) < LOOKED_AT

    def among(self, keys: list[int]) -> list[int]:
        """Those to look at."""
        return keys[:LOOKED_AT] if len(self.last) < LOOKED_AT else list(filter(self.last.__contains__, keys))

    def versions(self, key: Hashable) -> dict[str, int]:
        stored = ((path, visit.storage()) for path, visit in self.last.get(key, {}).items())
        return {path: tensor._version for path, tensor in stored if tensor is not None}

    def edited(self, key: Hashable, fields: dict[str, Any], since: dict[str, int] | None = None) -> str | None:
        """A field that has changed since the last visit, and was edited since then or since these versions."""
        before = self.last.get(key, {})
        now = self.last[key] = {path: visit for path, value in fields.items() if (visit := _visit(value))}
        for path in now.keys() & before.keys():
            old, new = before[path], now[path]
            if old.storage() is not new.storage() or old.address != new.address or old.digest == new.digest:
                continue
            # A buffer that is filled for every sample has one address for all.
            sharers = sum(path in own and own[path].address == new.address for own in self.last.values())
            if sharers == 1 and new.version != (old.version if since is None else since.get(path)):
                return path
        return None

"""Brings values from a device through one ring of pinned memory, with no wait and no event.

A stream copies each value into the ring, and then overwrites a mark before it. Whoever wants the value reads that mark
as plain memory, so the writer never calls the driver, which may hang or raise once a device has failed.
"""

import ctypes
import functools
import threading
from collections import deque
from collections.abc import Callable

import torch

RING_BYTES = 32 * 2**20
_ALIGNMENT = 64  # a value begins so far after its mark
_AWAITED = bytes.fromhex("a7c15f0d39e6b284")

_copy = torch._C.TensorBase.copy_  # as it is without the recorder's hook
on_loss: Callable[[], object] = lambda: None  # noqa: E731


class Transfer:
    __slots__ = ("data", "end", "size", "start")

    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        self.end = start + _room_for(size)
        self.data: bytes | None = None  # once it has left the ring


def _room_for(size: int) -> int:
    return _ALIGNMENT + size + -size % _ALIGNMENT


@functools.cache
def _stamp(device: torch.device) -> torch.Tensor:
    """Any bytes but the awaited ones will do, so no stream has to wait for these."""
    return torch.zeros(len(_AWAITED), dtype=torch.uint8, device=device)


class Ring:
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._pinned = torch.empty(RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        # Never freed: that calls the driver, and would abort a process whose device has failed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pinned))
        self._bytes = self._pinned.numpy().data
        self._transfers: deque[Transfer] = deque()
        self._lock = threading.RLock()

    def has_arrived(self, transfer: Transfer) -> bool:
        with self._lock:
            if transfer.data is None and self._bytes[transfer.start : transfer.start + len(_AWAITED)] != _AWAITED:
                start = transfer.start + _ALIGNMENT
                transfer.data = bytes(self._bytes[start : start + transfer.size])
        return transfer.data is not None

    def _place_for(self, size: int) -> int | None:
        transfers, room = self._transfers, _room_for(size)
        while transfers and transfers[0].data is not None:
            transfers.popleft()
        if not transfers:
            return 0 if room <= RING_BYTES else None
        oldest, end = transfers[0].start, transfers[-1].end
        if end > oldest and end + room > RING_BYTES:
            end = 0
        return end if end > oldest or end + room <= oldest else None

    def _make_room(self, size: int) -> int | None:
        """As a rule the writer takes values out. The job does only when the ring is full."""
        while (start := self._place_for(size)) is None and self._transfers and self.has_arrived(self._transfers[0]):
            pass
        return start

    def has_room(self, size: int) -> bool:
        with self._lock:
            return self._make_room(size) is not None

    def send(self, tensor: torch.Tensor) -> Transfer | None:
        """None if the ring is full, or if the copy would become a part of a CUDA graph."""
        with self._lock:
            if torch.cuda.is_current_stream_capturing() or (start := self._make_room(tensor.nbytes)) is None:
                on_loss()
                return None
            transfer, mark = Transfer(start, tensor.nbytes), slice(start, start + len(_AWAITED))
            self._bytes[mark] = _AWAITED
            self._transfers.append(transfer)
        try:
            place = self._pinned[start + _ALIGNMENT : start + _ALIGNMENT + transfer.size]
            _copy(place.view(tensor.dtype).view(tensor.shape), tensor, True)
        finally:  # a mark that stayed would hold up the whole ring
            _copy(self._pinned[mark], _stamp(tensor.device), True)
        return transfer


@functools.cache
def ring() -> Ring:
    return Ring()

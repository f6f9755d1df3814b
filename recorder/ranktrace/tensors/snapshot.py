"""Captures a value as it is now, at the least cost to the thread that holds it and with no wait for a device."""

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ranktrace.format.digest import BLOCK_WORDS, LANES, digest_bytes, digest_rows, digest_text, digest_texts, mix
from ranktrace.tensors.containers import MOST_DEPTH, MOST_FIELDS, entries_of, is_array
from ranktrace.tensors.digests import NUMPY_TYPES, digest_on_host, weigh_on_device
from ranktrace.tensors.ring import Transfer, ring

COPY_BYTES = 8 * 2**20  # a larger array is digested at once, to keep the queue small
_INT64, _FLOAT32 = NUMPY_TYPES[torch.int64], NUMPY_TYPES[torch.float32]
MOST_ROWS = 2**21  # a digest takes 8 bytes, so a value with more rows is known only by its shape
# All memory from address 1. A slice of it is what `ctypes.string_at` gives, without a foreign call and an audit event.
_MEMORY: Any = ctypes.cast(1, ctypes.POINTER(ctypes.c_char))

capturing_graph = False


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds real numbers in ordinary memory."""
    if type(tensor) is not torch.Tensor and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    exotic = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.dtype.is_complex
    return not exotic and (tensor.is_cpu or tensor.is_cuda)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside a tensor-parallel output, if it holds all the values."""
    if type(tensor).__name__ == "DTensor" and all(each.is_replicate() for each in tensor.placements):
        tensor = tensor._local_tensor
    # Under NCCL this only orders two streams, as the job's first use of the tensor would.
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def is_tracing() -> bool:
    """Whether tensor operations are being traced, transformed or captured, so that the recorder must make none."""
    return bool(
        capturing_graph
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def host_bytes(tensor: torch.Tensor) -> bytes:
    # Not tensor.numpy(): that makes the tensor's storage impossible to resize for good.
    if not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    address = tensor.data_ptr()
    return _MEMORY[address - 1 : address - 1 + tensor.nbytes] if address else bytes(tensor.nbytes)


class Snapshot:
    """A value's shape and type. Subclasses also hold its content."""

    __slots__ = ("dtype", "shape", "size")
    has_content = False
    has_array = False

    def __init__(self, shape: tuple[int, ...], dtype: str, size: int = 0) -> None:
        self.shape, self.dtype, self.size = shape, dtype, size

    def ready(self) -> bool:
        return True

    def array(self) -> np.ndarray:
        raise NotImplementedError

    def digests(self) -> np.ndarray:
        return digest_rows(np.atleast_1d(self.array()))


class HostCopy(Snapshot):
    __slots__ = ("_data", "_stored_as")
    has_content = has_array = True

    def __init__(self, shape: tuple[int, ...], dtype: str, data: bytes, stored_as: Any) -> None:
        self.shape, self.dtype, self.size = shape, dtype, len(data)
        self._data, self._stored_as = data, stored_as

    def array(self) -> np.ndarray:
        return np.ndarray(self.shape, self._stored_as, self._data)


class Texts(Snapshot):
    __slots__ = ("texts",)
    has_content = True

    def __init__(self, texts: Any) -> None:
        self.texts = list(texts)
        super().__init__((len(self.texts),), "str", sum(map(len, self.texts)))

    def digests(self) -> np.ndarray:
        return digest_texts(self.texts)


class Digested(Snapshot):
    __slots__ = ("_digests",)
    has_content = True

    def __init__(self, shape: tuple[int, ...], dtype: str, digests: np.ndarray) -> None:
        super().__init__(shape, dtype, digests.nbytes)
        self._digests = digests

    def digests(self) -> np.ndarray:
        return self._digests


class DeviceCopy(Snapshot):
    """What a CUDA stream will bring to the host: the tensor itself, or else the sums that its digests are made of."""

    __slots__ = ("_ring", "_stored_as", "_transfer", "has_array")
    has_content = True

    def __init__(self, tensor: torch.Tensor, transfer: Transfer, stored_as: torch.dtype, has_array: bool) -> None:
        super().__init__(tuple(tensor.shape), dtype_name(tensor.dtype), transfer.size)
        self._ring, self._transfer = ring(), transfer
        self._stored_as, self.has_array = NUMPY_TYPES[stored_as], has_array

    def ready(self) -> bool:
        return self._transfer.data is not None or self._ring.has_arrived(self._transfer)

    def array(self) -> np.ndarray:
        return np.frombuffer(self._transfer.data or b"", self._stored_as).reshape(self.shape if self.has_array else -1)

    def digests(self) -> np.ndarray:
        return super().digests() if self.has_array else mix(self.array())


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """In a type that numpy has."""
    if tensor.dtype in NUMPY_TYPES:
        return tensor
    return tensor.detach().to(torch.float32 if tensor.dtype.is_floating_point else torch.int64)


def _host_copy(tensor: torch.Tensor) -> HostCopy:
    stored = _as_stored(tensor)
    return HostCopy(tuple(tensor.shape), dtype_name(tensor.dtype), host_bytes(stored), NUMPY_TYPES[stored.dtype])


def _device_copy(tensor: torch.Tensor, is_whole: bool) -> Snapshot:
    sent = _as_stored(tensor.detach()) if is_whole else weigh_on_device(tensor.detach())
    if (transfer := ring().send(sent)) is None:
        return Snapshot(tuple(tensor.shape), dtype_name(tensor.dtype))
    return DeviceCopy(tensor, transfer, sent.dtype, is_whole)


def _take_tensor(tensor: torch.Tensor, room: int, is_mask: bool) -> Snapshot:
    dtype = dtype_name(tensor.dtype)
    if not is_plain(tensor):
        return Snapshot(() if tensor.is_nested else tuple(tensor.shape), dtype)
    if type(tensor) is not torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            tensor = tensor.detach().as_subclass(torch.Tensor)
    shape = tuple(tensor.shape)
    if shape and shape[0] > MOST_ROWS:
        return Snapshot(shape, dtype)
    is_wide = math.prod(shape[1:]) > LANES and shape[0] > 0
    if is_mask or (len(shape) == 2 and not tensor.dtype.is_floating_point):  # these may be tokens
        # On the host, larger ones are copied a block of rows at a time.
        fits = tensor.nbytes <= min(room, COPY_BYTES if tensor.is_cpu and shape[0] > 1 else 2 * COPY_BYTES)
    else:
        fits = not is_wide and tensor.nbytes <= min(room, COPY_BYTES)
    is_whole = fits or tensor.numel() <= 1
    if tensor.is_cuda:
        return _device_copy(tensor, is_whole)
    return _host_copy(tensor) if is_whole else Digested(shape, dtype, digest_on_host(tensor.detach()))


def _take_array(array: np.ndarray, room: int) -> Snapshot:
    if array.ndim and len(array) > MOST_ROWS:
        return Snapshot(array.shape, str(array.dtype))
    if array.dtype.kind == "U" and array.ndim == 1:
        return _take_texts(array.tolist() if array.nbytes <= COPY_BYTES else array, room)
    if array.dtype.kind not in "biuf":
        return Snapshot(array.shape, str(array.dtype))
    if array.nbytes <= min(room, COPY_BYTES) or array.size <= 1:
        return HostCopy(array.shape, str(array.dtype), array.tobytes(), array.dtype)
    return Digested(array.shape, str(array.dtype), digest_rows(array))


def _take_texts(texts: Any, room: int) -> Snapshot:
    if len(texts) <= BLOCK_WORDS and sum(map(len, texts)) <= min(room, COPY_BYTES):
        return Texts(texts)
    return Digested((len(texts),), "str", digest_texts(texts))


def _take_lists(rows: Sequence[list[Any]], room: int) -> Snapshot:
    if len(set(map(len, rows))) == 1 and len(rows) * len(rows[0]) <= BLOCK_WORDS:
        return _take_array(np.array(rows), room)
    digests = np.zeros(len(rows), np.uint64)
    for at, row in enumerate(rows):
        numbers = np.array([row], None if row else np.int64) if len(row) <= MOST_ROWS else None
        if numbers is None or numbers.dtype.kind == "O":  # an integer may not fit in 64 bits
            return Snapshot((len(rows),), "list")
        digests[at] = digest_rows(numbers)[0]
    return Digested((len(rows),), "list", digests)


def _digest_image(image: Any) -> int:
    """Of a PIL image. To load one that is not loaded yet would read the job's file."""
    own = vars(image)
    is_loaded = own.get("_im", own.get("im")) is not None and not own.get("tile")
    return digest_bytes(image.tobytes()) if is_loaded else 0


def digest_object(value: Any, depth: int = 0) -> int:
    """Of an image or a graph, or of a list or a dict of those, by its pixels and host arrays. 0 if any is unread."""
    if any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__):
        return _digest_image(value)
    if type(value) in (str, int, float, bool, type(None)):
        return digest_text(repr(value)) if depth else 0
    if is_array(value):
        snapshot = None if getattr(value, "is_cuda", False) else take(value)
        return digest_bytes(snapshot.digests().tobytes()) if snapshot and snapshot.has_content else 0
    entries = ("list", enumerate(value)) if type(value) in (list, tuple) else entries_of(value)
    if entries is None or depth >= MOST_DEPTH:
        return 0
    digests = []
    for _, item in entries[1]:
        digests.append(digest_object(item, depth + 1))
        if not digests[-1] or len(digests) > MOST_FIELDS:
            return 0
    return digest_bytes(np.array(digests, np.uint64).tobytes())


def _is_object(item: Any) -> bool:
    """Or a list of such. Arrays and dicts in a list may be whole batches, which are no rows."""
    item = item[0] if type(item) is list and item else item
    return not is_array(item) and not isinstance(item, (list, tuple, Mapping))


def _take_list(items: Sequence[Any], room: int) -> Snapshot:
    kinds = set(map(type, items)) if len(items) <= MOST_ROWS else set()
    if kinds == {str}:
        return _take_texts(items, room)
    if kinds and all(issubclass(kind, (int, float, np.number, np.bool_)) for kind in kinds):
        return _take_array(np.array(items), room)
    if kinds == {list} and all(type(value) in (int, float, bool) for row in items for value in row):
        return _take_lists(items, room)
    if kinds and _is_object(items[0]) and all(digests := list(map(digest_object, items))):
        return Digested((len(items),), "list", np.array(digests, np.uint64))
    return Snapshot((len(items),), "list")


def take(value: Any, room: int = 2 * COPY_BYTES, is_mask: bool = False) -> Snapshot:
    """A copy of a value that takes at most `room` bytes, and otherwise the digests of its rows."""
    # Nearly every field and loss is a small, dense tensor on the host, and the training thread is waiting.
    is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested
    if is_dense and (size := value.nbytes) <= room and size <= COPY_BYTES:
        dtype, shape = value.dtype, tuple(value.shape)
        if dtype is torch.int64 and len(shape) <= 2:
            return HostCopy(shape, "int64", host_bytes(value), _INT64)
        if dtype is torch.float32 and len(shape) <= 1:
            return HostCopy(shape, "float32", host_bytes(value), _FLOAT32)
    if isinstance(value, torch.Tensor):
        return _take_tensor(value, room, is_mask)
    if isinstance(value, np.ndarray):
        return _take_array(np.asarray(value), room)
    if type(value) in (list, tuple):
        return _take_list(value, room)
    return Snapshot((), type(value).__name__)

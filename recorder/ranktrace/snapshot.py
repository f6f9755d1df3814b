"""Captures a value as it is now, at the least cost to the thread that holds it and with no wait for a device."""

import ctypes
import functools
import math
from typing import Any

import numpy as np
import torch

from ranktrace.digest import LANES, digest_folded, digest_rows, digest_texts, fold

COPY_BYTES = 8 * 2**20  # a larger array is digested at once, to keep the queue small
FOLD_ELEMENTS = 2**24  # bounds the temporary tensors of one fold
_NUMPY_TYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}

# While a CUDA graph is being captured, no thread may query an event.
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


def is_tracing() -> bool:
    """Whether tensor operations are being traced, transformed or captured, so that the recorder must make none."""
    return bool(
        capturing_graph
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack()
    )


def host_bytes(tensor: torch.Tensor) -> bytes:
    # Not tensor.numpy(): that makes the tensor's storage impossible to resize for good.
    if not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    address = tensor.data_ptr()
    return ctypes.string_at(address, tensor.nbytes) if address else bytes(tensor.nbytes)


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


class InFlight(Snapshot):
    """Copies that a CUDA stream will finish: of the tensor itself, or of the folds of its long rows."""

    __slots__ = ("_copies", "_event", "has_array")
    has_content = True

    def __init__(self, tensor: torch.Tensor, dtype: str, parts: list[torch.Tensor], has_array: bool) -> None:
        super().__init__(tuple(tensor.shape), dtype, sum(part.nbytes for part in parts))
        self.has_array = has_array
        self._copies = [part.to("cpu", non_blocking=True) for part in parts]
        self._event = torch.cuda.Event()
        self._event.record(torch.cuda.current_stream(tensor.device))

    def ready(self) -> bool:
        try:
            return not capturing_graph and self._event.query()
        except RuntimeError:  # the device has failed, so these values will never come
            return False

    def array(self) -> np.ndarray:
        return self._copies[0].numpy()

    def digests(self) -> np.ndarray:
        return super().digests() if self.has_array else digest_folded(*(copy.numpy() for copy in self._copies))


def _fold_tensor(tensor: torch.Tensor) -> list[torch.Tensor]:
    folds = []
    for rows in tensor.split(max(1, FOLD_ELEMENTS // tensor[0].numel())):
        words = rows.float().contiguous().view(torch.int32) if rows.is_floating_point() else rows.long()
        down, across, rest = fold(words.reshape(len(rows), -1))
        folds.append((down, across, rest.clone()))
    return [torch.cat(parts) for parts in zip(*folds)]


def _take_tensor(tensor: torch.Tensor) -> Snapshot:
    dtype = dtype_name(tensor.dtype)
    if not is_plain(tensor):
        return Snapshot(() if tensor.is_nested else tuple(tensor.shape), dtype)
    if type(tensor) is not torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            tensor = tensor.detach().as_subclass(torch.Tensor)
    shape = tuple(tensor.shape)
    may_be_tokens = len(shape) == 2 and not tensor.dtype.is_floating_point and tensor.nbytes <= 2 * COPY_BYTES
    if not may_be_tokens and len(shape) > 1 and shape[0] and math.prod(shape[1:]) > LANES:
        parts = _fold_tensor(tensor.detach())
        if tensor.is_cuda:
            return InFlight(tensor, dtype, parts, has_array=False)
        return Digested(shape, dtype, digest_folded(*(part.numpy() for part in parts)))
    stored_as = dtype
    if dtype not in _NUMPY_TYPES:
        stored_as = "float32" if tensor.dtype.is_floating_point else "int64"
        tensor = tensor.detach().to(getattr(torch, stored_as))
    if tensor.is_cuda:
        return InFlight(tensor, dtype, [tensor.detach()], has_array=True)
    copy = HostCopy(shape, dtype, host_bytes(tensor), stored_as)
    return copy if may_be_tokens or copy.size <= COPY_BYTES else Digested(shape, dtype, copy.digests())


def _take_array(array: np.ndarray) -> Snapshot:
    if array.dtype.kind == "U" and array.ndim == 1:
        return Texts(array.tolist())
    if array.dtype.kind not in "biuf":
        return Snapshot(array.shape, str(array.dtype))
    if array.nbytes <= COPY_BYTES:
        return HostCopy(array.shape, str(array.dtype), array.tobytes(), array.dtype)
    pieces = np.array_split(array, min(len(array), array.nbytes // COPY_BYTES))
    return Digested(array.shape, str(array.dtype), np.concatenate([digest_rows(piece) for piece in pieces]))


def _take_list(items: list[Any] | tuple[Any, ...]) -> Snapshot:
    kinds = set(map(type, items))
    if kinds == {str}:
        return Texts(items)
    if kinds and all(issubclass(kind, (int, float, np.number, np.bool_)) for kind in kinds):
        return _take_array(np.array(items))
    if kinds == {list} and all(type(value) in (int, float, bool) for row in items for value in row):
        if len(set(map(len, items))) == 1:
            return _take_array(np.array(items))
        rows = [np.array([row], None if row else np.int64) for row in items]
        if all(row.dtype.kind != "O" for row in rows):  # an integer may not fit in 64 bits
            return Digested((len(items),), "list", np.concatenate([digest_rows(row) for row in rows]))
    return Snapshot((len(items),), "list")


def take(value: Any) -> Snapshot:
    # Nearly every field is a small, dense tensor of integers on the host, and the training thread is waiting.
    is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested
    if is_dense and value.dtype is torch.int64 and value.ndim <= 2 and value.nbytes <= COPY_BYTES:
        return HostCopy(tuple(value.shape), "int64", host_bytes(value), "int64")
    if isinstance(value, torch.Tensor):
        return _take_tensor(value)
    if isinstance(value, np.ndarray):
        return _take_array(np.asarray(value))
    if type(value) in (list, tuple):
        return _take_list(value)
    return Snapshot((), type(value).__name__)

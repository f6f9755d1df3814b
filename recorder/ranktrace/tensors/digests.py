"""The row digests of a tensor, made where it lies, in memory that does not grow with it."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import torch

from ranktrace.format import digest
from ranktrace.format.digest import LANES, Library, digest_blocks, digest_rows, mix, row_blocks, weigh_rows, weights_at

NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}
DEVICE_WORDS = 2**21  # that are converted at once; more than on a host, because each block launches kernels
DEVICE_SUMS = 2**20  # that are weighed at once
_SUMMED_IN_PLACE = (torch.bfloat16, torch.float32, torch.int64)


def _word_type(tensor: torch.Tensor) -> torch.dtype:
    if tensor.dtype is torch.bfloat16:
        return torch.int16
    return torch.int32 if tensor.is_floating_point() else torch.int64


def _words(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.long()
    return (tensor if tensor.dtype is torch.bfloat16 else tensor.float()).view(_word_type(tensor))


def _zeros(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return tensor.new_zeros((len(tensor), width), dtype=_word_type(tensor))


@functools.lru_cache(16)
def _weights(device: torch.device, stream: int, first: int, count: int) -> torch.Tensor:
    """Each stream has its own, since it may run ahead of the one that makes them."""
    return weights_at(torch.arange(first, first + count, device=device))


def _weigh(words: torch.Tensor, first: int) -> torch.Tensor:
    width, stream = words.shape[1], torch.cuda.current_stream(words.device).cuda_stream if words.is_cuda else 0
    sums = (words * _weights(words.device, stream, first, 1 << width.bit_length())[:width]).sum(1)
    return sums << 16 if words.dtype is torch.int16 else sums


_TORCH = Library(_words, _zeros, _weigh)


def weigh_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """Eight bytes a row, of which `mix` makes the digests."""
    width = max(math.prod(tensor.shape[1:]), 1)
    most = DEVICE_SUMS // min(width, LANES + width // LANES) * width or width
    if tensor.dtype not in _SUMMED_IN_PLACE or not tensor.is_contiguous():
        most = min(most, DEVICE_WORDS)
    sums, done = tensor.new_empty(len(tensor), dtype=torch.int64), 0
    for block in row_blocks(tensor, most):
        sums[done : done + len(block)] = weigh_rows(block, most, _TORCH)
        done += len(block)
    return sums


def _view_of(tensor: torch.Tensor) -> np.ndarray:
    """Not tensor.numpy(): that makes the tensor's storage impossible to resize for good."""
    kind = NUMPY_TYPES[tensor.dtype]
    strides = tuple([stride * kind.itemsize for stride in tensor.stride()])
    interface = {"shape": tuple(tensor.shape), "strides": strides, "typestr": kind.str, "version": 3}
    return np.asarray(
        SimpleNamespace(owner=tensor, __array_interface__=interface | {"data": (tensor.data_ptr(), True)})
    )


def _digest_block(block: torch.Tensor) -> np.ndarray:
    if block.dtype not in NUMPY_TYPES or not block.data_ptr() or block.is_neg():
        return mix(weigh_rows(block, digest.BLOCK_WORDS, _TORCH).numpy())
    # numpy is the quicker at sums, and torch at moving an image's channels.
    return digest_rows(_view_of(block.contiguous() if block.numel() <= digest.BLOCK_WORDS else block))


def digest_on_host(tensor: torch.Tensor) -> np.ndarray:
    return digest_blocks(tensor, digest.BLOCK_WORDS, _digest_block)

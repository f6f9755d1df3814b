"""A stand-in for one CUDA device, so that the recorder's device path runs where there is none. It is no GPU.

Tensors stay in host memory, and their storage is marked as the device's. A non-blocking copy to the host holds
garbage until its stream reaches it, LAG seconds later. What the recorder does to the device is counted in `seen`.
It has one stream, replays no graph, and shows nothing of NCCL or the driver's locks.
"""

import _thread
import sys
import threading
import time
import weakref
from collections import Counter, deque

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ranktrace.hooks import cuda_graphs
from ranktrace.runtime import state

LAG = 0.05
COPY_BYTES_A_SECOND = 20e9
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal", "__repr__"}
CUDA = torch.device("cuda", 0)

seen = Counter()
capturing = False
_live = Counter()


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        is_dense = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout is torch.strided
        return tensor.untyped_storage() if is_dense else None


def on_device(tensor):
    return getattr(_storage(tensor), "on_device", False)


def _caller():
    frame = sys._getframe(1)
    # The recorder's wrappers only pass the job's own calls on.
    while frame.f_back and (frame.f_globals is globals() or "<wrapper" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _hold(kind, owner, size):
    _live[kind] += size
    seen[f"peak {kind} bytes"] = max(seen[f"peak {kind} bytes"], _live[kind])
    weakref.finalize(owner, _live.subtract, {kind: size}).atexit = False


def _driver_call(*args, **kwargs):
    seen["FAULT: an event was made, which only the driver can query"] += 1


class Stream:
    cuda_stream = 0

    def __init__(self):
        self.pending, self.lock, self.busy_until = deque(), threading.RLock(), 0.0

    def enqueue(self, work, seconds=0.0):
        with self.lock:
            self.busy_until = max(self.busy_until, time.monotonic() + LAG) + seconds
            self.pending.append((self.busy_until, work))

    def advance(self, everything=False):
        with self.lock, torch._C.DisableTorchFunction(), torch.inference_mode():
            while self.pending and (everything or self.pending[0][0] <= time.monotonic()):
                self.pending.popleft()[1]()

    def synchronize(self):
        self.advance(everything=True)


stream = Stream()


def _run_stream():
    while True:
        time.sleep(LAG / 5)
        stream.advance()


def _pinned(tensor):
    """As torch's caching host allocator: sizes round up to a power of two."""
    storage = tensor.untyped_storage().fill_(0x5A)
    storage.is_pinned_here = True
    seen["cudaHostAlloc calls"] += 1
    _hold("pinned", storage, 1 << max(tensor.nbytes - 1, 0).bit_length())
    return tensor


def _to_host(target, tensor, non_blocking, by_recorder):
    if non_blocking and getattr(_storage(target), "is_pinned_here", False):
        seen.update({"copies to the host": 1, "bytes to the host": tensor.nbytes})
        now = tensor.detach().clone()
        stream.enqueue(lambda: torch._C.TensorBase.copy_(target, now), tensor.nbytes / COPY_BYTES_A_SECOND)
        return target
    _wait("a blocking copy", by_recorder)
    return torch._C.TensorBase.copy_(target, tensor)


def _wait(name, by_recorder):
    if by_recorder:
        seen[f"FAULT: the recorder waited for the device in {name}"] += 1
    stream.synchronize()


def _mark(result, by_recorder):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and (storage := _storage(tensor)) is not None and not on_device(tensor):
            storage.on_device = True
            if by_recorder:
                seen["kernels"] += 1
                _hold("device", storage, storage.nbytes())
    return result


class Device(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        by_recorder = _caller().startswith("ranktrace.")
        if name == "backward" and function is not torch.autograd.backward:  # what watches it is to meet the device too
            with Device():
                return torch.autograd.backward(args[0])
        if name in ("to", "cuda", "cpu"):
            tensor = args[0]
            kwargs.pop("copy", None)
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(args[1:] if name == "to" else [name]), **kwargs)
            was = on_device(tensor)
            will = was if device is None else device.type == "cuda"
            cast = tensor.to(dtype or tensor.dtype)
            if was and not will:
                target = torch.empty(cast.shape, dtype=cast.dtype)
                return _to_host(_pinned(target) if non_blocking else target, cast, non_blocking, by_recorder)
            return _mark(cast.clone() if cast is tensor and not was else cast, by_recorder) if will else cast
        if name == "copy_" and on_device(args[1]) and not on_device(args[0]):
            return _to_host(*args[:2], any(args[2:]) or kwargs.get("non_blocking"), by_recorder)
        if kwargs.pop("pin_memory", False):
            return _pinned(function(*args, **kwargs))
        from_device = any(isinstance(each, torch.Tensor) and on_device(each) for each in tree_leaves((args, kwargs)))
        if kwargs.get("device") is not None and name != "_parse_to":
            from_device, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if from_device and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if from_device and name in WAITS:
            _wait(name, by_recorder)
        if name in ("all_gather_single", "all_gather_into_tensor"):  # NCCL fills an output of any shape; gloo does not
            args = (args[0].view(-1, *args[1].shape[1:]), *args[1:])
        result = function(*args, **kwargs)
        return _mark(result, by_recorder) if from_device else result


class Graph:
    def capture_begin(self):
        global capturing
        capturing = True

    def capture_end(self):
        global capturing
        capturing = False

    def replay(self):
        pass


def install():
    torch.cuda.CUDAGraph = Graph
    if state.recording is not None:  # it has hooked the real class
        cuda_graphs.install(torch)
    base = torch._C.TensorBase

    def lies():  # torch's own code must go on taking its CPU paths
        return not _caller().startswith("torch.")

    torch.Tensor.is_cuda = property(lambda self: lies() and on_device(self))
    torch.Tensor.is_cpu = property(lambda self: not (lies() and on_device(self)) and base.is_cpu.__get__(self))
    torch.Tensor.device = property(lambda self: CUDA if lies() and on_device(self) else base.device.__get__(self))
    torch.cuda.Event, torch.cuda.current_stream = _driver_call, lambda device=None: stream
    torch.cuda.is_current_stream_capturing = lambda: capturing
    torch.cuda.synchronize = lambda device=None: stream.synchronize()
    torch.cuda.set_sync_debug_mode = lambda mode: None
    _thread.start_new_thread(_run_stream, ())
    Device().__enter__()


def faults():
    return [name for name in seen if name.startswith("FAULT")]

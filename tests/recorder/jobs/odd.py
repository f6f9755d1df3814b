"""Batches and uses of torch that are legal, and easy to break by looking."""

import collections
import dataclasses
import sys
import threading
import warnings

import numpy as np
import torch
from parts import Learner, Numbered, numbers, process_group, say
from torch import nn
from torch.utils.data import DataLoader

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Box:
    x: object
    note: object = None


def refuse(*args):
    raise RuntimeError("do not touch")


class Touchy:
    __repr__ = __str__ = __len__ = __iter__ = __bool__ = __eq__ = __getattr__ = __getitem__ = refuse

    def __init__(self, x):
        self.x = x


class TouchyDict(dict):
    __repr__ = __len__ = __iter__ = __getitem__ = items = keys = values = get = refuse


class TouchyList(list):
    __repr__ = __len__ = __iter__ = __getitem__ = refuse


class Marked(torch.Tensor):
    pass


def cycle(x):
    holder = {"x": x}
    holder["self"] = [holder, holder]
    return holder


def distribute(x):
    from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor

    return distribute_tensor(x, DeviceMesh("cpu", [0]), [Shard(0)])


MAKERS = {
    "nested containers": lambda x: {"a": [x, {"b": (x, None)}], 3: Pair(x, "y"), (1, 2): Box(x), None: {*range(3)}},
    "none": lambda x: None,
    "number": lambda x: 3,
    "empty": lambda x: {"list": [], "dict": {}, "tuple": (), "rows": x[:0], "columns": x[:, :0], "lists": [[], []]},
    "empty tokens": lambda x: {"input_ids": x[:, :0].long(), "labels": x[:0].long()},
    "strings": lambda x: (["a", "\ud800", "", "é"], "text", b"bytes", [b"a"] * 4, np.array(["a", "b", "c", "d"])),
    "ragged": lambda x: [[1], [2, 3], [], [2**70, 0.5]],
    "huge numbers": lambda x: [2**70, 1, 2, 3],
    "cycle": cycle,
    "touchy": Touchy,
    "touchy field": lambda x: {"x": x, "other": Touchy(1), "several": [Touchy(1)] * 4},
    "touchy dict": lambda x: TouchyDict(x=x),
    "touchy list": lambda x: TouchyList([x, x]),
    "generator": lambda x: (row for row in x),
    "sparse": lambda x: (x.to_sparse(), x.to_sparse_csr()),
    "meta": lambda x: {"input_ids": x.long().to("meta"), "x": x.to("meta")},
    "nested tensor": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    "jagged tensor": lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
    "dtensor": distribute,
    "dtypes": lambda x: [x.to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.cfloat)],
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "with gradient": lambda x: x.clone().requires_grad_() * 2,
    "subclass": lambda x: x.as_subclass(Marked),
    "views": lambda x: (x.T, x[:, ::2], x[:1].expand(4, -1), x[0, 0]),
    "not finite": lambda x: (x / 0, np.full((4, 2), 1e300), np.full((4, 2), 1e-300)),
    "numpy": lambda x: (
        np.array([None] * 4),
        np.zeros(4, "i4,f4"),
        np.zeros(4, "M8[s]"),
        np.zeros(4, ">i4"),
        np.float32(1),
    ),
}


def batches():
    """Each oddity as a batch, as a sample, and as a model's input and output."""
    from ranktrace.runtime import state

    class Echo(nn.Linear):
        def forward(self, value):
            return value

    warnings.simplefilter("ignore")
    np.seterr(all="raise")
    model, samples = Echo(1, 1), list(torch.arange(32.0).reshape(2, 4, 4))
    with process_group(), torch.no_grad():
        for name, make in MAKERS.items():
            gaps, state.warned = state.recording.counts["gaps"], False
            made = [make(x) for x in samples]
            loaders = (
                DataLoader(range(8), 4, collate_fn=lambda indices, made=made: made[indices[0] // 4]),
                DataLoader(made, 1, collate_fn=lambda items: items[0]),
            )
            same = [model(batch) is own for loader in loaders for batch, own in zip(loader, made, strict=True)]
            state.recording.write_now(60)
            say(name=name, fine=same == [True] * 4 and gaps == state.recording.counts["gaps"])


def threads():
    def drain(batches, lock):
        while True:
            with lock:
                batch = next(batches, None)
            if batch is None:
                return
            model(batch[0])

    sys.setswitchinterval(1e-5)
    model = Learner().model
    shared = [(iter(DataLoader(Numbered(400), 2, num_workers=workers)), threading.Lock()) for workers in (0, 0, 1)]
    pool = [threading.Thread(target=drain, args=arguments) for arguments in shared * 2]
    for thread in pool:
        thread.start()
    for thread in pool:
        thread.join()


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.layer(x), y, reduction="none")


def transforms():
    torch.manual_seed(0)
    warnings.simplefilter("ignore", DeprecationWarning)
    model = WithLoss().eval()
    for x, y in DataLoader(Numbered(4), 4):
        with torch.no_grad():
            say(batch=numbers(x), vmap=torch.vmap(model)(x, y).tolist())
            if hasattr(torch.jit, "trace"):  # the newest torch has no TorchScript
                traced, scripted = torch.jit.trace(model, (x, y)), torch.jit.script(model)
                say(trace=traced(x, y).tolist(), graph=[node.kind() for node in traced.inlined_graph.nodes()])
                say(script=scripted(x, y).tolist())
            say(fx=torch.fx.symbolic_trace(model).code)
            say(export=[str(node.target) for node in torch.export.export(model, (x, y)).graph.nodes])
            say(meta=list(WithLoss().to("meta")(x.to("meta"), y.to("meta")).shape))
        say(grad=torch.func.grad(lambda x, y=y: model(x, y).sum())(x).tolist())
        with torch.inference_mode():
            say(inference=model(x.clone(), y).tolist())

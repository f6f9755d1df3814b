"""The names that belong to a library. An adapter states its own as `STACK`, and general code reads them all here."""

import dataclasses


@dataclasses.dataclass
class Stack:
    packages: tuple[str, ...] = ()  # their versions are recorded, and their samplers do what their settings say
    versions: tuple[str, ...] = ()  # other packages whose versions are recorded
    internal_modules: tuple[str, ...] = ()  # their collectives move parameters and gradients, not samples
    serialisers: tuple[str, ...] = ()  # modules that call `torch.save` or `pickle.dump` to send, hash or wrap an object
    model_wrappers: tuple[str, ...] = ()  # classes whose first child is the model
    data_parallel: tuple[str, ...] = ()  # classes that share gradients among ranks
    sampler_links: tuple[str, ...] = ()  # attributes that lead from a sampler or a stream to the one inside it
    stream_padders: tuple[str, ...] = ()  # classes that fill a stream's last step with samples from the start


_PARALLEL = ("DistributedDataParallel", "FullyShardedDataParallel")
known = Stack(
    packages=("torch",),
    internal_modules=("torch.distributed.", "torch.nn."),
    serialisers=(
        "torch.storage",
        "torch.distributed.",
        "torch._",
        "torch.package",
        "torch.serialization",
        "numpy.",
        "joblib.",
    ),
    model_wrappers=(*_PARALLEL, "OptimizedModule", "DataParallel"),
    data_parallel=(*_PARALLEL, "FSDPModule"),
    sampler_links=("batch_sampler", "sampler", "_batch_sampler", "_sampler"),
)


def declare(stack: Stack) -> None:
    for name, names in vars(stack).items():
        setattr(known, name, tuple(dict.fromkeys(getattr(known, name) + names)))

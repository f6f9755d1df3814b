"""Watches a process's imports: torch starts the recorder, and each library that it adapts to gets its hooks.

Every Python under `ranktrace record` runs this at start-up, and most of them never train. So it loads no module that
Python has not loaded already, and whoever imports it at start-up takes it out of `sys.modules` again.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_TORCH_HOOKS = (
    *("exits", "files", "loader", "fetch", "moves", "model"),
    *("learning", "cuda_graphs", "collectives", "saving"),
)
# The job's module, and the functions that hook it. Each adapter's `HOOKS` are added.
INSTALLERS = {
    "torch": [*(f"hooks.{name}:install" for name in _TORCH_HOOKS), "preflight.stopping:install"],
    "torch._dynamo.eval_frame": ["runtime.patching:hide_from_dynamo"],
    "torch.distributed.algorithms.join": ["hooks.layout:install_join"],
    "torch.distributed.device_mesh": ["hooks.layout:install_mesh"],
    "torch.distributed.pipelining.stage": ["hooks.layout:install_pipeline"],
    "torch.distributed.checkpoint.state_dict_loader": ["hooks.saving:install_sharded_loader"],
    "torch.distributed.checkpoint.state_dict_saver": ["hooks.saving:install_sharded_saver"],
}

_HERE = os.path.dirname(os.path.abspath(__file__))
# mpirun and the deepspeed launcher pass only some variables on to other nodes, by their prefixes.
if _FORWARDED := os.environ.get("OMPI_RANKTRACE") or os.environ.get("PYTHON_RANKTRACE"):
    os.environ.setdefault("RANKTRACE", bytes.fromhex(_FORWARDED).decode())
_SETTINGS = os.environ.get("RANKTRACE")  # a job may change its environment before it imports torch


class RanktraceFinder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # another finder may ask all the others too

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name in ("ranktrace", "_ranktrace_tripwire"):
            return self._find_own(name)
        spec = self._ask_others(name, path) if name in INSTALLERS else None
        if spec is not None and spec.loader is not None:
            spec.loader = _ReportingLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def _find_own(self, name: str) -> "ModuleSpec | None":
        """Beside this file, if the job's Python is not one that ranktrace is installed in."""
        spec = self._ask_others(name, None)
        if spec is not None and spec.has_location:  # a mere folder of that name has none
            return spec
        return self._ask_others(name, [_HERE])

    def _ask_others(self, name: str, path: "Any") -> "ModuleSpec | None":
        if name in self._asking:
            return None
        self._asking.add(name)
        try:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            return next(filter(None, specs), None)
        finally:
            self._asking.discard(name)


class _ReportingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _loaded(module)


def _loaded(module: "ModuleType") -> None:
    try:
        if module.__name__ == "torch" and _SETTINGS:
            __import__("ranktrace.activation").activation.from_environment(_SETTINGS)
        if activation := sys.modules.get("ranktrace.activation"):
            activation.hook(module)
    except Exception as error:
        sys.stderr.write(f"ranktrace: not recording this process: {error!r}\n")


def _stop_recorder() -> None:
    if activation := sys.modules.get("ranktrace.activation"):
        activation.stop()


def _read_adapters() -> None:
    """From their text, because importing one would load the recorder."""
    folder = os.path.join(_HERE, "ranktrace", "adapters")
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py") and name[0].isalpha():
            with open(os.path.join(folder, name), "rb") as file:
                hooks = eval(file.read().partition(b"\nHOOKS = ")[2].partition(b"}")[0] + b"}")
            INSTALLERS.update({module: [f"adapters.{name[:-3]}:{function}"] for module, function in hooks.items()})


def _watch_imports() -> None:
    # By name, because this file may run more than once, as a module of its own each time.
    if any(type(finder).__name__ == RanktraceFinder.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, RanktraceFinder())
    # Registered before the job's own exit handlers, so that it runs after them.
    was_loaded = "atexit" in sys.modules
    __import__("atexit").register(_stop_recorder)
    if not was_loaded:
        del sys.modules["atexit"]


_read_adapters()
_watch_imports()

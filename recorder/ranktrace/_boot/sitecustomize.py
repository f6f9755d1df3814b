"""Python runs this at start-up, because `ranktrace record` puts its folder first on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    if "ranktrace" not in sys.modules:
        # By path, because the job's Python may not be the one that ranktrace is installed in.
        _run(importlib.machinery.PathFinder.find_spec("ranktrace", [os.path.dirname(os.path.dirname(_HERE))]))
    importlib.import_module("ranktrace.activation").from_environment()
except Exception as error:
    print(f"ranktrace: not recording this process: {error!r}", file=sys.stderr)

# Step aside for the sitecustomize that this one hides.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_run(importlib.machinery.PathFinder.find_spec("sitecustomize"))

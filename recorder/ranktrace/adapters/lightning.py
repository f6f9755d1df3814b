"""Lightning: its step and phase, and the rows that `predict` returns."""

import functools
from types import ModuleType
from typing import Any

from ranktrace.capture.predictions import record_result
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack

HOOKS = {
    "lightning.pytorch.trainer.trainer": "install",
    "pytorch_lightning.trainer.trainer": "install",
    "lightning_fabric": "",
}
STACK = Stack(packages=("lightning", "pytorch_lightning", "lightning_fabric"))


def install(module: ModuleType) -> None:
    for name in ("fit", "validate", "test", "predict"):
        watch(module.Trainer, name, functools.partial(_running, name))


def _running(entry: str, recording: Recording, trainer: Any, /, *args: Any, **kwargs: Any) -> Watch:
    # Lightning's loggers number steps from 0.
    recording.library_step = lambda: trainer.global_step
    recording.library_phase = lambda: (
        "evaluate" if trainer.evaluating or trainer.sanity_checking or trainer.predicting else "train"
    )
    output, error = yield
    recording.library_step = recording.library_phase = None
    if entry == "predict" and error is None:
        record_result(recording, "Trainer.predict", "local", output)

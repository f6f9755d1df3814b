"""DeepSpeed: its engine's groups, and its count of steps, which includes those that overflow or precede a resume."""

from types import ModuleType
from typing import Any

from ranktrace.hooks.layout import record_team
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.stacks import Stack

HOOKS = {"deepspeed": "install"}
STACK = Stack(
    packages=("deepspeed",),
    internal_modules=("deepspeed.",),
    model_wrappers=("DeepSpeedEngine",),
    data_parallel=("DeepSpeedEngine",),
)


def install(module: ModuleType) -> None:
    watch(module.DeepSpeedEngine, "__init__", _engine_made)
    for name in ("_take_model_step", "load_checkpoint"):
        watch(module.DeepSpeedEngine, name, _steps_counted)


def _engine_made(recording: Recording, engine: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is not None:
        return
    own = vars(engine)
    # With no `mpu` or mesh the group is only the world, whatever else the job does with its ranks.
    is_stated = own.get("mpu") is not None or own.get("mesh_device") is not None
    if is_stated and own.get("data_parallel_group") is not None:
        record_team(recording, "replicas", own["data_parallel_group"], "DeepSpeed")
    if own.get("sequence_parallel_size", 1) > 1:
        record_team(recording, "slices", own["seq_parallel_group"], "DeepSpeed")
    if own.get("pipeline_parallelism") and (grid := own.get("mpu")) is not None:
        record_team(recording, "stages", grid.get_pipe_parallel_group(), "DeepSpeed")


def _steps_counted(recording: Recording, engine: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None and engine.global_steps:
        recording.optimizer_steps = engine.global_steps

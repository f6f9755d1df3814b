"""DeepSpeed, FairScale and Megatron need no hook, only their names."""

from ranktrace.runtime.stacks import Stack

HOOKS = {"deepspeed": "", "fairscale": "", "megatron.core": ""}
STACK = Stack(
    versions=("deepspeed",),
    internal_modules=("deepspeed.", "fairscale.", "megatron.core.tensor_parallel"),
    model_wrappers=("DeepSpeedEngine",),
    data_parallel=("DeepSpeedEngine",),
)

"""FairScale needs no hook, only its name."""

from ranktrace.runtime.stacks import Stack

HOOKS = {"fairscale": ""}
STACK = Stack(internal_modules=("fairscale.",))

"""Reads a loss's autograd graph, and leaves it as it is."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ranktrace.tensors.snapshot import is_plain


class HiddenError(Exception):
    """A saved tensor cannot be read without changing the run."""


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def kind_of(node: Any) -> str:
    return type(node).__name__


def walk(root: Any, most: int, is_last: Callable[[Any], bool] = lambda node: False) -> Iterator[Any]:
    """At most so many nodes, the nearest first. It does not go past one that `is_last`."""
    waiting, seen = deque([root]), {root, None}
    while waiting and most:
        yield (node := waiting.popleft())
        most -= 1
        if not is_last(node):
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)


def saved(node: Any, name: str) -> Any:
    """A tensor that a node keeps for its backward pass, or None if it was given none."""
    try:
        # To unpack through a hook would recompute a checkpoint, or fetch what was offloaded. An older torch does not
        # tell whether there is a hook.
        if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", True) is not None:
            raise HiddenError
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError:  # it was freed or overwritten, which the job's own backward pass is about to report
        raise HiddenError from None
    # FSDP frees the memory under a weight between its uses.
    if tensor is not None and not (is_plain(tensor) and tensor.untyped_storage().nbytes()):
        raise HiddenError
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor

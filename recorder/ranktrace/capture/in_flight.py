"""Tells which batch a backward pass belongs to, where a pipeline has sent several forward before the first returns.

Autograd numbers its nodes as they are made, so each model call owns a range of those numbers.
"""

from collections import deque
from typing import Any, NamedTuple

import torch

from ranktrace.capture.graph import walk
from ranktrace.runtime.recording import BatchRef

MOST_CALLS, MOST_NODES = 256, 64

next_node_number = torch._C._autograd._get_sequence_nr


class _Forward(NamedTuple):
    batch: BatchRef
    nodes: range


class InFlight:
    """The model calls with gradients that no backward pass has come to."""

    def __init__(self) -> None:
        self._calls: deque[_Forward] = deque(maxlen=MOST_CALLS)

    def add(self, batch: BatchRef, first_node: int) -> None:
        self._calls.append(_Forward(batch, range(first_node, next_node_number())))

    def clear(self) -> None:
        self._calls.clear()

    def settle(self, root: Any, latest: BatchRef | None) -> BatchRef | None:
        """The batch of a backward pass from this node, if that is one batch and may not be the `latest`."""
        if root is None or all(call.batch is latest for call in self._calls):
            self._calls.clear()
            return None
        reached = set(map(self._batch_of, walk(root, MOST_NODES, lambda node: self._batch_of(node) is not None)))
        reached.discard(None)
        self._calls = deque((call for call in self._calls if call.batch not in reached), MOST_CALLS)
        return reached.pop() if len(reached) == 1 else None

    def _batch_of(self, node: Any) -> BatchRef | None:
        number = node._sequence_nr()
        return next((call.batch for call in self._calls if number in call.nodes), None)

"""Runs one function on many items, on this machine."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ranktrace_analyzer.parallel import sizes
from ranktrace_analyzer.parallel.scratch import Scratch


class Workers:
    """Threads of this process. polars, pyarrow and numpy let go of Python's lock while they work."""

    are_local = True

    def __init__(self, threads: int = 1) -> None:
        self._threads, self.scratch = threads, Scratch()

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """In order. `function` may be sent to another machine, so it must not refer to a `Run`."""
        if self._threads == 1 or len(items) < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(function, items))


def local_cores() -> Workers:
    return Workers(min(os.process_cpu_count() or 1, sizes.MOST_THREADS))

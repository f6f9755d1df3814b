"""Runs one function on many items, on the workers of a Dask scheduler."""

import importlib.metadata
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.parallel.scratch import FOLDER_VARIABLE, Scratch
from ranktrace_analyzer.parallel.workers import Workers, local_cores

PATIENCE_SECONDS = 10  # for the scheduler to answer, and for a first worker to join it


def _call(function: bytes, item: bytes) -> bytes:
    """All travels as bytes, because Dask would search lists and dicts for tasks."""
    return pickle.dumps(pickle.loads(function)(pickle.loads(item)))


def _dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise RanktraceError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    return distributed


def _first_that_differs(client: Any, ask: Callable[[str], Any], argument: str, wanted: object) -> str | None:
    """Among the workers. One that has just died says nothing of the rest."""
    answers = client.run(ask, argument, on_error="return")
    living = {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}
    return min((worker for worker, answer in living.items() if answer != wanted), default=None)


class Cluster(Workers):
    """The workers read the trace, and pass rows to each other through a scratch folder that all of them see."""

    are_local = False

    def __init__(self, address: str, trace: Path) -> None:
        if not trace.is_dir():
            raise RanktraceError(f"--scheduler needs a trace folder that the workers see, and {trace} is none")
        self._address, self.scratch = address, Scratch(trace, room=0)
        with self._connect() as client:
            try:
                client.wait_for_workers(1, PATIENCE_SECONDS)
            except TimeoutError:
                raise RanktraceError(f"the scheduler at {address} has no workers") from None
            self._check_workers(client, trace.absolute())

    def _connect(self) -> Any:
        """For each use, so that an open trace holds no connection."""
        try:
            return _dask().Client(self._address, timeout=PATIENCE_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise RanktraceError(f"cannot reach a Dask scheduler at {self._address}: {error}") from None

    def _check_workers(self, client: Any, trace: Path) -> None:
        version = importlib.metadata.version("ranktrace")
        if worker := _first_that_differs(client, importlib.metadata.version, "ranktrace", version):
            raise RanktraceError(f"the worker at {worker} does not have ranktrace {version}; install it there")
        if worker := _first_that_differs(client, os.path.isdir, str(trace), True):
            raise RanktraceError(f"the worker at {worker} cannot see {trace}; all must see the trace at that path")
        if worker := _first_that_differs(client, os.path.isdir, self.scratch.folder, True):
            raise RanktraceError(
                f"the worker at {worker} cannot see {self.scratch.folder}, which was just made; the trace, and any "
                f"folder in {FOLDER_VARIABLE}, must be on a file system that all share"
            )

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        import cloudpickle

        with self._connect() as client:
            try:
                # As a task and not as data, it is sent once, and is made again if the worker that holds it dies.
                shared = client.submit(bytes, cloudpickle.dumps(function), pure=False)
                futures = client.map(_call, [shared] * len(items), list(map(cloudpickle.dumps, items)), pure=False)
                return list(map(pickle.loads, client.gather(futures)))
            except _dask().KilledWorker:
                raise RanktraceError("one task has killed several workers; give each thread of theirs 1 GB") from None
            except (CancelledError, _dask().client.ClosedClientError, _dask().comm.CommClosedError) as error:
                raise RanktraceError(f"lost the scheduler at {self._address}: {error}") from None


def workers_for(trace: Path, scheduler: str | None) -> Workers:
    return local_cores() if scheduler is None else Cluster(scheduler, trace)

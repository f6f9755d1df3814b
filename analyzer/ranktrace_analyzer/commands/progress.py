"""Shows what a long command is doing, on a terminal only, and only once it has taken a while."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

QUIET_SECONDS = 1.0


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the current step."""
    steps = [doing]
    done = threading.Event()

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
            task = display.add_task(steps[-1])
            while not done.wait(0.1):
                display.update(task, description=steps[-1])

    with ExitStack() as stack:
        if sys.stderr.isatty():
            thread = threading.Thread(target=show, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
        yield lambda step: steps.append(f"{doing}: {step}")

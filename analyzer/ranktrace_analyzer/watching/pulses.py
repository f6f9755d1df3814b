"""Tells a process that lives from one that is gone, by whether it still touches its files."""

import contextlib
import time
from pathlib import Path

from ranktrace_analyzer.reading.processes import Process

SILENT_SECONDS = 30  # an idle writer touches its events every five


class Pulses:
    """Times are the watcher's own, since a node's clock may differ from it by any amount."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[Path, tuple[int, int, float]] = {}  # a file's size and stamp, and when those were first seen

    def _look_at(self, file: Path) -> bool:
        """Whether it has grown, or is new."""
        with contextlib.suppress(OSError):  # a file may be replaced between the listing and the look
            status, before = file.stat(), self._seen.get(file)
            if before is None or before[:2] != (status.st_size, status.st_mtime_ns):
                self._seen[file] = status.st_size, status.st_mtime_ns, time.monotonic()
                return before is None or before[0] != status.st_size or file.suffix == ".json"
        return False

    def look(self) -> bool:
        """Whether anything was written since the last look."""
        files = (*self._folder.rglob("events.arrow"), *self._folder.rglob("launch-*.json"))
        return sum(map(self._look_at, files)) > 0

    def silence(self, process: Process) -> float:
        """For how many seconds, at least, it has given no sign."""
        seen = self._seen.get(self._folder / process.folder / "events.arrow")
        return time.monotonic() - seen[2] if seen else 0.0

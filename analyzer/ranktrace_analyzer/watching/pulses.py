"""Tells a process that lives from one that is gone, by whether it still touches its files."""

import contextlib
import re
import time
from pathlib import Path

from ranktrace_analyzer.reading.processes import Process

SILENT_SECONDS = 30  # an idle writer touches its events every five

_WATCHED = re.compile(r"events\.arrow|(events|journal)-.*\.arrows|launch-.*\.json")


class Pulses:
    """Times are the watcher's own, since a node's clock may differ from it by any amount."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, tuple[int, int]] = {}  # the size and stamp of each
        self._signs: dict[Path, float] = {}  # by folder: when a file in it was last seen to change

    def _listed(self) -> dict[Path, tuple[int, int]]:
        """Every flush changes a process's events, or one of the journals beside them, which come and go."""
        found = {}
        for folder, _, names in self._folder.walk():
            for name in filter(_WATCHED.fullmatch, names):
                with contextlib.suppress(OSError):  # a file may be removed between the listing and the look
                    status = (folder / name).stat()
                    found[folder / name] = status.st_size, status.st_mtime_ns
        return found

    def look(self) -> bool:
        """Whether anything was written since the last look. An idle writer only touches its events."""
        before, self._files, has_news = self._files, self._listed(), False
        for file, (size, stamp) in self._files.items():
            if before.get(file) != (size, stamp):
                self._signs[file.parent] = time.monotonic()
                has_news |= file not in before or before[file][0] != size or file.suffix == ".json"
        return has_news

    def silence(self, process: Process) -> float:
        """For how many seconds, at least, it has given no sign."""
        sign = self._signs.get(self._folder / process.folder)
        return 0.0 if sign is None else time.monotonic() - sign

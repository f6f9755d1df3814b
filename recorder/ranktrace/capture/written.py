"""Reads back the text files that a job writes after it has evaluated, whichever library wrote them.

A file is read once it is closed: when the next pass begins, before a file is moved or deleted, or at the job's end.
"""

import contextlib
import csv
import os

from ranktrace.capture.predictions import record_columns
from ranktrace.capture.text_tables import table_in
from ranktrace.format.digest import digest_bytes
from ranktrace.format.events import ResultMade
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import user_site

MOST_FILES, LARGEST_FILE = 64, 32 * 2**20


class Written:
    def __init__(self) -> None:
        self.waiting: dict[str, str] = {}  # by path: the line that opened it
        self.is_reading = False
        self.known: str | None = None  # a file whose values another hook is recording


def note_writing(recording: Recording, path: str) -> None:
    written = recording.notes(Written)
    if path in written.waiting or len(written.waiting) >= MOST_FILES:
        read_written(recording)
    if path != written.known and len(written.waiting) < MOST_FILES:
        written.waiting[path] = user_site()


def _open_files() -> set[tuple[int, int]]:
    """The device and inode of each file that this process holds open."""
    found = set()
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(descriptor))
            found.add((status.st_dev, status.st_ino))
    return found


def _record_file(recording: Recording, path: str, site: str) -> None:
    file = digest_bytes(os.fsencode(path))
    made = ResultMade(-1, os.path.basename(path), "saved", site, recording.place, file)
    record_columns(recording, made, table_in(path))


def read_written(recording: Recording) -> None:
    written = recording.notes(Written)
    if not written.waiting or written.is_reading or not os.path.isdir("/dev/fd"):
        return
    written.is_reading, held = True, _open_files()
    try:
        for path, site in list(written.waiting.items()):
            # A file may be gone, or hold no table.
            with contextlib.suppress(OSError, ValueError, RecursionError, csv.Error):
                del written.waiting[path]
                status = os.stat(path)
                if (status.st_dev, status.st_ino) in held:
                    written.waiting[path] = site
                elif recording.has_evaluated and os.path.isfile(path) and status.st_size <= LARGEST_FILE:
                    _record_file(recording, path, site)
    finally:
        written.is_reading = False

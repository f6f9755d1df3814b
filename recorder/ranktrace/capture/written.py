"""Reads back the text files that a job writes after it has evaluated, whichever library wrote them.

A file is read once it is closed: when the next pass begins, before a file is moved or deleted, or at the job's end.
"""

import contextlib
import csv
import os
from collections import Counter

from ranktrace.capture.predictions import record_columns
from ranktrace.capture.text_tables import table_in
from ranktrace.format.digest import digest_bytes
from ranktrace.format.events import ResultMade
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import user_site

MOST_WAITING, LARGEST_FILE = 64, 8 * 2**20  # read as Python objects, a file takes some ten times its size
# After each evaluation. A job may write a file for every sample, or its whole log anew at every step.
MOST_FILES_A_LINE, MOST_READINGS_A_FILE = 64, 2


class Written:
    def __init__(self) -> None:
        self.waiting: dict[str, ResultMade] = {}  # by path
        self.is_reading = False
        self.known: str | None = None  # a file whose values another hook is recording
        self._evaluation: int | None = None
        self._readings: Counter[str] = Counter()  # by line and by path

    def may_read(self, evaluation: int, path: str, site: str) -> bool:
        if evaluation != self._evaluation:
            self._evaluation, self._readings = evaluation, Counter()
        if self._readings[site] >= MOST_FILES_A_LINE or self._readings[path] >= MOST_READINGS_A_FILE:
            return False
        self._readings.update((site, path))
        return True


def file_digest(path: str) -> int:
    return digest_bytes(os.fsencode(os.path.abspath(path)))


def note_writing(recording: Recording, path: str) -> None:
    written = recording.notes(Written)
    if path in written.waiting or len(written.waiting) >= MOST_WAITING:
        read_written(recording)
    if path != written.known and len(written.waiting) < MOST_WAITING:
        name = os.path.basename(path)
        written.waiting[path] = ResultMade(-1, name, "saved", user_site(), recording.place, file_digest(path))


def _open_files() -> set[tuple[int, int]]:
    """The device and inode of each file that this process holds open."""
    found = set()
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(descriptor))
            found.add((status.st_dev, status.st_ino))
    return found


def _read(recording: Recording, path: str, made: ResultMade, held: set[tuple[int, int]]) -> None:
    written, status, evaluation = recording.notes(Written), os.stat(path), recording.last_evaluation
    if (status.st_dev, status.st_ino) in held:
        written.waiting[path] = made
        return
    is_readable = os.path.isfile(path) and status.st_size <= LARGEST_FILE
    if is_readable and evaluation is not None and written.may_read(evaluation, path, made.site):
        record_columns(recording, made, table_in(path))


def read_written(recording: Recording) -> None:
    written = recording.notes(Written)
    if not written.waiting or written.is_reading or not os.path.isdir("/dev/fd"):
        return
    waiting, written.waiting, written.is_reading = written.waiting, {}, True
    try:
        held = _open_files()
        for path, made in waiting.items():
            # A file may be gone, or hold no table.
            with contextlib.suppress(OSError, ValueError, RecursionError, csv.Error):
                _read(recording, path, made, held)
    finally:
        written.is_reading = False

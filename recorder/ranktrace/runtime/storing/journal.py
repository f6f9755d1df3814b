"""The journal: one entry a flush, compressed as a whole. It begins again in a new file with all that is pending."""

import json

from ranktrace.format.arrow import MAGIC, Encoder, build_from_rows
from ranktrace.format.names import JOURNAL, Ranged
from ranktrace.runtime.storing.folder import Folder
from ranktrace.runtime.storing.pending import Rows


class Journal:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._encoder: Encoder
        self._files: list[str] = []
        self._entry: tuple[Ranged, bytes] | None = None
        self.entries = 0  # since it last began again

    @property
    def is_behind(self) -> bool:
        """The last entry was not written, or only in part, so none may follow it."""
        return self._entry is not None

    def begin_again(self) -> None:
        self._entry, self.entries = None, 0

    def add(self, flushes: range, rows: Rows, time: float, is_resting: bool) -> None:
        if not self.entries:
            self._encoder = Encoder(JOURNAL)  # one remembers each of its batches, for a footer
        facts = json.dumps({"time": time, "resting": is_resting}).encode()
        self._encoder.add(build_from_rows(JOURNAL, [*rows.streams(), ("flush", facts)]))
        data = self._encoder.take()
        entry = data if self.entries else data[len(MAGIC) + len(self._encoder.schema) :]
        self._entry = Ranged(JOURNAL, flushes.start, flushes.stop), entry
        self.entries += 1

    def write(self) -> None:
        """Call it only when every piece is written: the files that a piece has replaced are given up."""
        replaced = self._files if self.entries <= 1 else []
        if self._entry is not None:
            file, data = self._entry
            if self.entries == 1 or not self._folder.append(self._files[-1], data):
                self._folder.create(file.name, self._encoder.schema + data)
                self._files = [*self._files, file.name]
            self._entry = None
        self._folder.retire(replaced)
        self._files = self._files[len(replaced) :]

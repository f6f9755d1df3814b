"""A process's folder: every operation on the disk, and the count of its bytes. What failed may be tried again."""

import contextlib
import errno
import os
import time
from collections import deque
from collections.abc import Iterable

GRACE_SECONDS = 60.0  # a copy that has listed a file has this long to open it

# How a mount answers that never appends, or never opens a file to write it again.
_REFUSALS = {errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}


def _open_existing(path: str, flags: int) -> int:
    # A file that was deleted must not come back without its beginning.
    return os.open(path, flags & ~os.O_CREAT)


class Folder:
    """Files are opened for each write: forked children inherit nothing, and network filesystems publish on close."""

    def __init__(self, path: str, max_size: int) -> None:
        self.path, self._max_size = path, max_size
        self._sizes: dict[str, int] = {}
        self._retired: deque[tuple[float, str, int]] = deque()
        self._is_made = False
        self.can_append = True
        self.size = 0  # of all but retired files
        self.answered_at = 0.0

    @property
    def room(self) -> int:
        return self._max_size - self.size

    def create(self, name: str, data: bytes) -> None:
        if not self._is_made:
            os.makedirs(self.path, exist_ok=True)
            self._is_made = True
        self._make_room(len(data))
        try:
            with open(os.path.join(self.path, name), "wb") as file:
                file.write(data)
        except OSError:
            self._delete(name)
            raise
        self._count(name, len(data))

    def append(self, name: str, data: bytes) -> bool:
        """False if this mount cannot."""
        if not self.can_append:
            return False
        self._make_room(len(data))
        try:
            with open(os.path.join(self.path, name), "ab", opener=_open_existing) as file:
                size = file.tell()
                if size < self._sizes[name]:
                    raise OSError(errno.EIO, f"{name} has lost bytes")
                if size > self._sizes[name]:  # an earlier try got this far
                    file.truncate(self._sizes[name])
                file.write(data)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            self.can_append = False
            return False
        self._count(name, len(data))
        return True

    def read(self, name: str) -> bytes:
        with open(os.path.join(self.path, name), "rb") as file:
            data = file.read()
        self.answered_at = time.monotonic()
        return data

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(os.path.join(self.path, name))

    def retire(self, names: Iterable[str]) -> None:
        """Other files now hold all that these do."""
        for name in names:
            size = self._sizes.pop(name)
            self.size -= size
            self._retired.append((time.monotonic(), name, size))

    def delete_retired(self, at_once: bool = False) -> None:
        due = sum(at_once or time.monotonic() - since >= GRACE_SECONDS for since, _, _ in self._retired)
        # Many fall due together, and a slow mount must not keep the next flush waiting.
        for _ in range(due if at_once else min(due, 2 + due // 8)):
            self._delete(self._retired.popleft()[1])

    def _make_room(self, size: int) -> None:
        if sum(own for _, _, own in self._retired) + size > self.room:
            self.delete_retired(at_once=True)

    def _delete(self, name: str) -> None:
        with contextlib.suppress(OSError):  # a reader passes over what is left behind
            os.unlink(os.path.join(self.path, name))
        self.answered_at = time.monotonic()

    def _count(self, name: str, size: int) -> None:
        self._sizes[name] = self._sizes.get(name, 0) + size
        self.size += size
        self.answered_at = time.monotonic()

"""Repacks a tar as a zip in a nameless temporary file, because a compressed tar can only be read from its start."""

import gzip
import posixpath
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits

_GZIP_MAGIC = b"\x1f\x8b"
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
_PROCESS_FOLDERS = ("rank-", "process-")


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(tarfile.BLOCKSIZE)


def is_tar(path: Path) -> bool:
    head = _head(path)
    return head.startswith(_GZIP_MAGIC) or head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT)


class _Bounded:
    """A file that refuses to give more than a real trace of its size would."""

    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path = file, path
        self._left = limits.ZIP_GROWTH * path.stat().st_size + limits.ZIP_ALLOWANCE

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._left -= len(data)
        if self._left < 0:
            raise RanktraceError(f"{self._path} unpacks to far more than a real trace of this size")
        return data


def _copy_members(tar: tarfile.TarFile, archive: zipfile.ZipFile, is_wanted: Callable[[str], bool], path: Path) -> None:
    held: set[str] = set()
    links: dict[str, str] = {}
    for count, member in enumerate(tar, 1):
        if count > limits.MOST_FILES:
            raise RanktraceError(f"{path} holds more than {limits.MOST_FILES:,} files")
        name = posixpath.normpath(member.name).lstrip("/")  # `tar -P` keeps the slash
        held.add(posixpath.basename(posixpath.dirname(name)))
        if member.issym() and posixpath.basename(name).startswith(_PROCESS_FOLDERS):
            links[name] = posixpath.basename(posixpath.normpath(member.linkname))
        # A sparse file takes no room in the tar, whatever size it claims.
        elif member.isfile() and not member.issparse() and is_wanted(name) and (stored := tar.extractfile(member)):
            with archive.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(stored, copy, limits.MIB)
    for name, target in links.items():
        if target not in held:
            raise RanktraceError(f"{path} holds only a link to {name}, and not its files; pack it with `tar -czhf`")


def repacked(path: Path, is_wanted: Callable[[str], bool]) -> zipfile.ZipFile:
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    opener: Any = gzip.open if _head(path).startswith(_GZIP_MAGIC) else open
    try:
        with opener(path, "rb") as file, zipfile.ZipFile(spool, "w") as archive:
            bounded: Any = _Bounded(file, path)
            with tarfile.open(fileobj=bounded, mode="r|", bufsize=2**16) as tar:
                _copy_members(tar, archive, is_wanted, path)
            while bounded.read(limits.MIB):  # gzip checks its checksum only at the end
                pass
    except BaseException:
        spool.close()
        raise
    opened = zipfile.ZipFile(spool)
    weakref.finalize(opened, spool.close)
    return opened

"""The files of a trace, in a folder, a zip or a tar. No name in an archive ever becomes a path on disk."""

import errno
import io
import os
import stat
import tarfile
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ranktrace.format.names import SUFFIXES
from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.tars import is_tar, repacked

_USUAL_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_IN_ZIP_GROWTH = 10
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError, ValueError)
_GONE = (errno.ENOENT, errno.ESTALE)
_SIGNS_OF_A_TRACE = ("events.arrow", "bundle.json", "launch-*.json", "*/events.arrow")


def _is_wanted(path: str) -> bool:
    # macOS adds a `._name` beside every file that it copies or zips.
    return path.endswith((*SUFFIXES, ".json")) and not PurePosixPath(path).name.startswith("._")


def _leads_to_trace(link: Path) -> bool:
    """A trace folder may also hold links to data or checkpoints, which would take long to go through."""
    return any(next(link.glob(pattern), None) for pattern in _SIGNS_OF_A_TRACE)


def _sizes_in(folder: str | Path, names: list[str]) -> dict[str, int]:
    """A running job may write and delete files meanwhile."""
    sizes = {}
    # The events first, so that the other files are at least as long as they say.
    for name in sorted(filter(_is_wanted, names), key=lambda name: not name.startswith("events")):
        path = os.path.join(folder, name)
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno in _GONE and name not in (now := os.listdir(folder)):
                return _sizes_in(folder, now)
            continue
        if stat.S_ISREG(status.st_mode):
            sizes[name] = status.st_size
    return sizes


def _is_superseded(name: str, sizes: dict[str, int]) -> bool:
    """Where files cannot be renamed, a launch's file is empty while it is written, and its end gets another."""
    is_launch = name.endswith(".json") and name.rpartition("/")[2].startswith("launch-")
    return is_launch and (not sizes[name] or bool(sizes.get(name.removesuffix(".json") + ".ended.json")))


class VanishedError(RanktraceError):
    """A file has gone since it was listed. If the job is running, others have replaced it."""


class Source:
    """`sizes` holds every file that may belong to a trace, by its relative POSIX path.

    With `only`, no more than that process's folder need be listed. After an `earlier` opening of the same trace,
    only the events that have been written since are read.
    """

    def __init__(self, path: Path, only: str | None = None, earlier: Source | None = None) -> None:
        self.path = path
        self.logs: dict[str, Any] = earlier.logs if earlier else {}  # by folder: what has been read of its events
        self.piece_sizes: dict[Hashable, list[int]] = {}  # how each span that was read to its end divides
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        if not path.exists():
            raise RanktraceError(f"{path} does not exist")
        try:
            if path.is_dir():
                self.sizes = self._list_folder() if only is None else self._list_process(only)
            elif path.is_file() and is_tar(path):
                self.sizes = self._list_archive(repacked(path, _is_wanted))
            elif path.is_file() and zipfile.is_zipfile(path):
                self.sizes = self._list_archive(zipfile.ZipFile(path))
            else:
                raise RanktraceError(f"{path} is neither a trace folder nor a whole zip or tar file")
        except _DAMAGE as error:
            raise RanktraceError(f"cannot read {path}: {error}") from None
        self.budget = limits.Budget(path.stat().st_size if self._archive else sum(self.sizes.values()))
        self.sizes = {name: size for name, size in self.sizes.items() if not _is_superseded(name, self.sizes)}
        self._folders: dict[str, dict[str, int]] = defaultdict(dict)
        for name, size in self.sizes.items():
            folder, _, file = name.rpartition("/")
            self._folders[folder][file] = size

    def files_in(self, folder: str) -> dict[str, int]:
        """Sizes by name."""
        return self._folders[folder]

    def list_again(self, folder: str) -> bool:
        """Whether a running job has changed this folder since it was listed."""
        before = self._folders[folder]
        if self._archive is None:
            with suppress(OSError):
                self._folders[folder] = _sizes_in(self.path / folder, os.listdir(self.path / folder))
        return self._folders[folder] != before

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._archive.open(self._members[name]) if self._archive else open(self.path / name, "rb") as file:
                yield file
                while self._archive and file.read(limits.MIB):  # a zip checks its checksum only at the end
                    pass
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno in _GONE:
                raise VanishedError(f"{name} was deleted while it was being read") from None
            raise RanktraceError(f"{name} is damaged: {error}") from None

    def _list_process(self, folder: str) -> dict[str, int]:
        sizes = _sizes_in(self.path / folder, os.listdir(self.path / folder))
        return {f"{folder}/{name}".lstrip("/"): size for name, size in sizes.items()}

    def _list_folder(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        seen = 0
        entered = set()  # links may form a ring
        for folder, subfolders, names in os.walk(self.path, followlinks=True):
            relative, real = Path(folder).relative_to(self.path), os.path.realpath(folder)
            is_stray_link = relative.parts and os.path.islink(folder) and not _leads_to_trace(Path(folder))
            if real in entered or is_stray_link:
                subfolders.clear()
                continue
            entered.add(real)
            if len(relative.parts) >= limits.DEEPEST_FOLDER:
                subfolders.clear()
            seen += len(names) + 1
            if seen > limits.MOST_FILES:
                raise RanktraceError(f"{self.path} holds more than {limits.MOST_FILES:,} files")
            prefix = f"{relative.as_posix()}/" if relative.parts else ""
            sizes |= {prefix + name: size for name, size in _sizes_in(folder, names).items()}
        return sizes

    def _list_archive(self, archive: zipfile.ZipFile) -> dict[str, int]:
        self._archive = archive
        weakref.finalize(self, archive.close)  # in a cycle, its file could be collected first, with a warning
        # Artifact stores zip whatever they are given, a zip too.
        files = [
            member for member in self._archive.infolist() if not member.is_dir() and "__MACOSX" not in member.filename
        ]
        if len(files) == 1 and files[0].filename.endswith(".zip") and files[0].compress_type in _USUAL_METHODS:
            if files[0].file_size > _ZIP_IN_ZIP_GROWTH * self.path.stat().st_size:
                raise RanktraceError(f"{self.path} unzips to far more than a real trace of this size")
            self._archive = zipfile.ZipFile(io.BytesIO(self._archive.read(files[0])))
        members = self._archive.infolist()
        if len(members) > limits.MOST_FILES:
            raise RanktraceError(f"{self.path} holds more than {limits.MOST_FILES:,} files")
        for member in members:
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts or str(name)[1:3] == ":/":
                raise RanktraceError(f"{self.path} holds a path that leaves the archive: {member.filename}")
            if stat.S_ISLNK(member.external_attr >> 16):
                raise RanktraceError(f"{self.path} holds a link: {member.filename}")
            if _is_wanted(str(name)):
                # Other methods decompress a whole block at once, whatever size the archive declares.
                if member.compress_type not in _USUAL_METHODS:
                    raise RanktraceError(f"{self.path} uses an unusual compression; unzip it and open the folder")
                self._members[str(name)] = member
        sizes = {name: member.file_size for name, member in self._members.items()}
        if sum(sizes.values()) > limits.ZIP_GROWTH * self.path.stat().st_size + limits.ZIP_ALLOWANCE:
            raise RanktraceError(f"{self.path} unzips to far more than a real trace of this size")
        return sizes

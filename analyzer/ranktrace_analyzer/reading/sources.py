"""The files of a trace, in a folder, a zip or a tar. No name in an archive ever becomes a path on disk."""

import io
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from ranktrace_analyzer.errors import RanktraceError
from ranktrace_analyzer.reading import limits
from ranktrace_analyzer.reading.tars import is_tar, repacked

_USUAL_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_IN_ZIP_GROWTH = 10
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError, ValueError)
_SIGNS_OF_A_TRACE = ("events.arrow", "bundle.json", "launch-*.json", "*/events.arrow")


def _is_wanted(path: str) -> bool:
    # macOS adds a `._name` beside every file that it copies or zips.
    return path.endswith((".arrow", ".json")) and not PurePosixPath(path).name.startswith("._")


def _leads_to_trace(link: Path) -> bool:
    """A trace folder may also hold links to data or checkpoints, which would take long to go through."""
    return any(next(link.glob(pattern), None) for pattern in _SIGNS_OF_A_TRACE)


class Source:
    """`sizes` holds every file that may belong to a trace, by its relative POSIX path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.piece_sizes: dict[str, list[int]] = {}  # how each file that was read to its end divides
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        if not path.exists():
            raise RanktraceError(f"{path} does not exist")
        try:
            if path.is_dir():
                self.sizes = self._list_folder()
            elif path.is_file() and is_tar(path):
                self.sizes = self._list_archive(repacked(path, _is_wanted))
            elif path.is_file() and zipfile.is_zipfile(path):
                self.sizes = self._list_archive(zipfile.ZipFile(path))
            else:
                raise RanktraceError(f"{path} is neither a trace folder nor a whole zip or tar file")
        except _DAMAGE as error:
            raise RanktraceError(f"cannot read {path}: {error}") from None
        self.budget = limits.Budget(path.stat().st_size if self._archive else sum(self.sizes.values()))

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._archive.open(self._members[name]) if self._archive else open(self.path / name, "rb") as file:
                yield file
                while self._archive and file.read(limits.MIB):  # a zip checks its checksum only at the end
                    pass
        except _DAMAGE as error:
            raise RanktraceError(f"{name} is damaged: {error}") from None

    def _list_folder(self) -> dict[str, int]:
        sizes, seen = {}, 0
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
            for name in filter(_is_wanted, names):
                if (file := Path(folder, name)).is_file():
                    sizes[(relative / name).as_posix()] = file.stat().st_size
        return sizes

    def _list_archive(self, archive: zipfile.ZipFile) -> dict[str, int]:
        self._archive = archive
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

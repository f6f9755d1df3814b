"""A bundle gives the same result however people have moved it about."""

import gzip
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.analyzer.reading.editing import edit_events, rank_folder, unpack
from tests.support.commands import assert_refused, ranktrace
from traces.cases import FOLDER

EXAMPLE = "padded-gather/broken"
BUNDLE, EXPECTED = FOLDER / f"{EXAMPLE}.zip", (FOLDER / f"{EXAMPLE}.txt").read_text(encoding="utf-8")
COMMAND = [sys.executable, "-m", "ranktrace_analyzer"]


def rezip(path, rename, extras=(), method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(BUNDLE) as source, zipfile.ZipFile(path, "w", method) as target:
        for name in reversed(source.namelist()):
            target.writestr(rename(name), source.read(name))
            for extra in extras:
                folder, _, file = rename(name).rpartition("/")
                if (junk := extra.format(folder=folder, file=file)) not in target.namelist():
                    target.writestr(junk, b"\x00\x05\x16\x07 Mac OS X")
    return path


def linked(folder, name):
    """The rank folders lie elsewhere. Beside their links are one that leads back, and one to nothing."""
    trace = unpack(EXAMPLE, folder / name)
    for rank in sorted(trace.glob("attempt-1/rank-*")):
        rank.symlink_to(rank.rename(folder / rank.name), target_is_directory=True)
    (trace / "attempt-1" / "ring").symlink_to(trace, target_is_directory=True)
    (trace / "gone").symlink_to(folder / "nothing")
    return trace


def packed(folder, kind, root=None):
    return shutil.make_archive(folder / "b", kind, root or unpack(EXAMPLE, folder / "x"))


HANDLINGS = {
    "tar.gz": lambda folder: packed(folder, "gztar"),
    "tar": lambda folder: packed(folder, "tar"),
    "tar.gz renamed": lambda folder: shutil.move(packed(folder, "gztar"), folder / "trace.tgz.txt"),
    "linked": lambda folder: linked(folder, "run"),
    "linked, and packed with what they lead to": lambda folder: packed(
        folder, "gztar", linked(folder / "in", "run").parent
    ),
    "unzipped": lambda folder: unpack(EXAMPLE, folder / "bug"),
    "unzipped deeper": lambda folder: unpack(EXAMPLE, folder / "bug" / "bug (1)").parent,
    "renamed": lambda folder: shutil.copy(BUNDLE, folder / "trace [final] (2) é 跟踪.dat"),
    "odd folder": lambda folder: unpack(EXAMPLE, folder / "my runs [*] {ü}?"),
    "stored": lambda folder: rezip(folder / "b.zip", str, method=zipfile.ZIP_STORED),
    "by macOS": lambda folder: rezip(
        folder / "b.zip", "bug é/{}".format, ["__MACOSX/{folder}/._{file}", "{folder}/.DS_Store", "{folder}/._{file}"]
    ),
    "by Windows": lambda folder: rezip(folder / "b.zip", lambda name: f"bug/{name}".replace("/", "\\")),
    "zipped twice": lambda folder: shutil.make_archive(folder / "outer", "zip", BUNDLE.parent, BUNDLE.name),
    "shell": lambda folder: shutil.make_archive(folder / "b", "zip", unpack(EXAMPLE, folder / "x")),
}


@pytest.mark.parametrize("handling", HANDLINGS)
def test_same_result(handling, tmp_path):
    assert ranktrace("check", HANDLINGS[handling](tmp_path)) == (1, EXPECTED, "")


def test_a_tar_of_links_alone_says_how_to_pack_it(tmp_path):
    assert_refused(ranktrace("check", packed(tmp_path, "gztar", linked(tmp_path, "run"))), "pack it with `tar -czhf`")


def test_a_tar_that_is_cut_short_damaged_or_a_bomb_gets_one_line(tmp_path):
    whole = Path(packed(tmp_path, "gztar")).read_bytes()
    (tmp_path / "half.tgz").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "flipped.tgz").write_bytes(whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:])
    (tmp_path / "text.gz").write_bytes(gzip.compress(b"no tar" * 1000))
    for name in ("half.tgz", "flipped.tgz", "text.gz"):
        assert_refused(ranktrace("check", tmp_path / name), f"cannot read {tmp_path / name}")
    with open(tmp_path / "x" / "zeros", "wb") as file:
        file.truncate(2**27)
    assert_refused(ranktrace("check", packed(tmp_path, "gztar", tmp_path / "x")), "unpacks to far more")


def test_a_link_to_something_else_is_not_gone_through(tmp_path):
    (tmp_path / "data" / "deep" / "deeper").mkdir(parents=True)
    (tmp_path / "data" / "deep" / "deeper" / "events.arrow").write_text("somebody else's")
    (unpack(EXAMPLE, tmp_path / "run") / "data").symlink_to(tmp_path / "data", target_is_directory=True)
    assert ranktrace("check", tmp_path / "run") == (1, EXPECTED, "")


def test_json_files_saved_by_windows(tmp_path):
    for file in unpack(EXAMPLE, tmp_path).glob("*.json"):
        file.write_text(file.read_text() + "\r\n", encoding="utf-8-sig")
    assert ranktrace("check", tmp_path) == (1, EXPECTED, "")


def test_a_rank_that_was_copied_twice_counts_once(tmp_path):
    shutil.copytree(rank_folder(unpack(EXAMPLE, tmp_path), 1), tmp_path / "node 2" / "rank-1")
    assert ranktrace("check", tmp_path) == (1, EXPECTED, "")


def test_output_to_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*COMMAND, "check", BUNDLE], stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_output_to_a_terminal_that_is_not_utf8():
    environment = os.environ | {"PYTHONIOENCODING": "cp437"}
    done = subprocess.run([*COMMAND, "check", FOLDER / "masked-packs/broken.zip"], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"9 of 65 packs have no target" in done.stdout


def test_a_newer_format_names_both_versions(tmp_path):
    (unpack(EXAMPLE, tmp_path) / "bundle.json").write_text('{"format": 7}')
    assert_refused(ranktrace("check", tmp_path), "has trace format 7, and this ranktrace reads up to format 2")
    (tmp_path / "bundle.json").unlink()
    edit_events(rank_folder(tmp_path), "process", lambda event: {"format": 8})
    assert_refused(ranktrace("check", tmp_path), "has trace format 8, and this ranktrace reads up to format 2")


@pytest.mark.parametrize("command", ["check", "show", "bundle"])
def test_missing_empty_and_foreign_traces_get_one_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(ranktrace(command, "absent"), "absent does not exist")
    assert_refused(ranktrace(command, "."), "holds no ranktrace recording")
    (tmp_path / "notes.txt").write_text("hello")
    assert_refused(ranktrace(command, "notes.txt"), "neither a trace folder nor a whole zip or tar file")
    (tmp_path / "half.zip").write_bytes(BUNDLE.read_bytes()[:5000])
    assert_refused(ranktrace(command, "half.zip"), "neither a trace folder nor a whole zip or tar file")
    (tmp_path / "events.arrow").write_text("time,kind,data\n1,2,3\n")
    assert_refused(ranktrace(command, "."), "not an Arrow file")

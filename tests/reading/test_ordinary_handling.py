"""A bundle gives the same result however people have moved it about."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.commands.running import assert_refused, ranktrace
from tests.reading.editing import edit_events, rank_folder, unpack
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


HANDLINGS = {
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
    assert_refused(ranktrace("check", tmp_path), "has trace format 7, and this ranktrace reads format 1")
    (tmp_path / "bundle.json").unlink()
    edit_events(rank_folder(tmp_path), "process", lambda event: {"format": 8})
    assert_refused(ranktrace("check", tmp_path), "has trace format 8, and this ranktrace reads format 1")


@pytest.mark.parametrize("command", ["check", "show", "bundle"])
def test_missing_empty_and_foreign_traces_get_one_line(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(ranktrace(command, "absent"), "absent does not exist")
    assert_refused(ranktrace(command, "."), "holds no ranktrace recording")
    (tmp_path / "notes.txt").write_text("hello")
    assert_refused(ranktrace(command, "notes.txt"), "neither a trace folder nor a whole zip file")
    (tmp_path / "half.zip").write_bytes(BUNDLE.read_bytes()[:5000])
    assert_refused(ranktrace(command, "half.zip"), "neither a trace folder nor a whole zip file")
    (tmp_path / "events.arrow").write_text("time,kind,data\n1,2,3\n")
    assert_refused(ranktrace(command, "."), "not an Arrow file")

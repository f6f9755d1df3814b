"""No canary may be found in a default bundle: as text, as token ids, as a cipher, or by hashing a guess."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from ranktrace.format.digest import digest_bytes, digest_texts
from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from tests.analyzer.bundling import canary_job as job
from tests.support.commands import ranktrace
from tests.support.truth import assert_bundle_agrees, assert_truth

WORDS = {
    "text": "embezzled",
    "system prompt": "Zanzibar",
    "sample id": job.SAMPLE_ID.partition("-")[2],
    "numeric id": str(job.NUMERIC_ID)[:6],
    "message": "canarymessage",
    "local": "canarylocal",
    "source": "canarysource",
    "argument": "canaryargument",
    "environment": "canarytoken",
    "path": "canaryhome",
    "run id": "canaryrun",
    "data file": "canaryfile",
    "saved file": "canarypredictions",
}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    home = tmp_path_factory.mktemp("canaryhome")
    shutil.copy(job.__file__, home / "train.py")
    options = ["-o", "run", "--id-field", "id", "--run-id", "canaryrun"]
    command = [sys.executable, "-m", "ranktrace_analyzer", "record", *options, sys.executable, home / "train.py"]
    done = subprocess.run(
        [*command, "canaryargument"], cwd=home, env=os.environ | {"API_TOKEN": "canarytoken"}, capture_output=True
    )
    assert b"canarymessage" in done.stderr and b"ranktrace: recording ended" in done.stderr
    return Trace(home / "run")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def contents(path):
    """All the text in a zip, and each of its integer columns, read without ranktrace."""
    texts, columns = [], []
    with zipfile.ZipFile(path) as opened:
        for name in opened.namelist():
            data = opened.read(name)
            texts += [name, data.decode("latin-1")]
            for column in pl.DataFrame(pa.ipc.open_file(data).read_all()) if name.endswith(".arrow") else ():
                column = (column.explode() if column.dtype == pl.List else column).drop_nulls()
                if column.dtype.is_integer():
                    columns.append(column.to_list())
                texts += map(str, column)
    return "\n".join(texts), columns


def pattern_of(values):
    """What a renaming leaves: which values are equal."""
    numbers = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def leaks(path, tokenizer):
    text, columns = contents(path)
    found = {name for name, word in WORDS.items() if word in text}
    numbers = {number for column in columns for number in column}
    pairs = {pair for column in columns for pair in zip(column, column[1:])}
    for name, phrase in (("text", job.TEXT), ("system prompt", job.SYSTEM)):
        ids = tokenizer(f" {phrase}")["input_ids"]
        if pairs & set(zip(ids[1:], ids[2:])) or numbers & {token for token in ids if token > 1000}:
            found.add(f"{name} as ids")
    rows = [
        tokenizer(tokenizer.apply_chat_template(job.conversation(n), chat_template=job.TEMPLATE, tokenize=False))
        for n in range(16)
    ]
    rows = [row["input_ids"] for row in rows]
    guesses = {digest_bytes(np.array(row, np.int32)) for row in rows} | {*digest_texts([f"{job.SAMPLE_ID}-5"]).tolist()}
    if guesses & numbers:
        found.add("a guess")
    cipher = pattern_of(rows[12])
    if any(
        pattern_of(column[at : at + len(cipher)]) == cipher for column in columns for at in range(min(len(column), 400))
    ):
        found.add("a cipher")
    return found


def test_default_bundle_holds_no_canary_and_the_same_findings(trace, tokenizer, tmp_path):
    report = trace.check()
    assert_truth(report, ["role-order", "crash"], samples=[5])
    assert_bundle_agrees(trace, report, tmp_path / "bug.zip")
    assert leaks(tmp_path / "bug.zip", tokenizer) == set()
    text = contents(tmp_path / "bug.zip")[0]
    # A short host or user name may occur by chance, but not as a whole value or inside a path.
    private = [f'"{socket.gethostname()}"', f"/{getpass.getuser()}/", sys.prefix, "site-packages"]
    assert [word for word in private if word in text] == []


def test_bundle_that_is_cut_to_size_holds_no_canary(trace, tokenizer, tmp_path):
    whole = write_bundle(trace, tmp_path / "whole.zip")
    assert write_bundle(trace, tmp_path / "cut.zip", limit=whole.size // 2).left_out
    assert leaks(tmp_path / "cut.zip", tokenizer) == set()


def test_canaries_are_found_in_the_trace_itself(trace, tokenizer, tmp_path):
    zipped = shutil.make_archive(tmp_path / "run", "zip", trace.path)
    expected = {*WORDS, "text as ids", "system prompt as ids", "a guess", "a cipher"}
    assert leaks(zipped, tokenizer) == expected


def test_a_bundle_that_is_unzipped_inside_its_trace_changes_nothing(trace, tmp_path):
    folder = shutil.copytree(trace.path, tmp_path / "run")
    commands = [["check", folder], ["check", folder, "--format", "markdown"]]
    before = [ranktrace(*command) for command in commands]
    write_bundle(Trace(folder), folder / "bug.zip")
    for inside in (folder / "bug", folder):
        shutil.unpack_archive(folder / "bug.zip", inside)
        assert [ranktrace(*command) for command in commands] == before
        assert ranktrace("report", folder, "-o", tmp_path / "page.html", "--force").status == 0
        assert "canary" not in (tmp_path / "page.html").read_text() + before[1].output
    assert "canarymessage" in before[0].output


def test_a_bundle_is_redacted_again_whatever_it_says_of_itself(trace, tmp_path):
    write_bundle(trace, tmp_path / "bug.zip", "all")
    shutil.unpack_archive(tmp_path / "bug.zip", tmp_path / "bug")
    manifest = tmp_path / "bug" / "bundle.json"
    manifest.write_text(manifest.read_text().replace('"text": "all"', '"text": "none"'))
    assert "walrus" in ranktrace("check", tmp_path / "bug").output
    assert "walrus" not in ranktrace("check", tmp_path / "bug", "--format", "markdown").output


def test_two_bundles_share_no_digest(trace, tmp_path):
    digests = []
    for name in ("one.zip", "two.zip"):
        write_bundle(trace, tmp_path / name)
        digests.append(set(Trace(tmp_path / name).table("samples").collect()["content"]))
    assert len(digests[0]) == 16 and not digests[0] & digests[1]


@pytest.mark.parametrize(("text", "shown"), [("none", []), ("findings", [5]), ("all", [4, 5])])
def test_text_is_held_only_for_the_samples_opted_in(trace, tmp_path, text, shown):
    output = ranktrace("bundle", trace.path, "-o", tmp_path / "bug.zip", "--text", text).output
    assert ("ALSO discloses" in output) == bool(shown)
    texts = {sample: ranktrace("show", tmp_path / "bug.zip", "--sample", sample).output for sample in (4, 5)}
    assert [sample for sample in texts if f"Case {sample}: the walrus" in texts[sample]] == shown
    assert "canarymessage" not in contents(tmp_path / "bug.zip")[0]


def test_bundle_is_not_left_half_written(trace, tmp_path):
    result = ranktrace("bundle", trace.path, "-o", tmp_path / "bug.zip", "--max-size", "0.0001")
    assert (result.status, list(Path(tmp_path).iterdir())) == (2, [])
    assert "raise --max-size" in result.errors


def test_a_bundle_of_a_window_holds_no_canary(trace, tokenizer, tmp_path):
    window = Trace(trace.path, steps="2:")
    assert window.run.window.start == 2
    assert_bundle_agrees(window, window.check(), tmp_path / "bug.zip")
    assert leaks(tmp_path / "bug.zip", tokenizer) == set()

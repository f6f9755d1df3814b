"""A stranger's bundle gets a one-line refusal, or a report in which its strings are only text."""

import io
import json
import stat
import struct
import zipfile

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from ranktrace.format.arrow import Encoder, Lists, build
from tests.analyzer.reading.editing import edit_events, rank_folder, read_table, unpack, write_bytes, write_table
from tests.analyzer.reading.mutations import check_mutant
from tests.support.commands import assert_refused, ranktrace
from traces.cases import FOLDER

EXAMPLE = "role-overwrite/broken"


@pytest.fixture
def folder(tmp_path):
    return rank_folder(unpack(EXAMPLE, tmp_path))


def check(folder):
    return ranktrace("check", folder.parent.parent)


def with_member(tmp_path, member, data=b"x"):
    path = tmp_path / "inside" / "bug.zip"
    path.parent.mkdir()
    path.write_bytes((FOLDER / f"{EXAMPLE}.zip").read_bytes())
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as opened:
        opened.writestr(member, data)
    return path


@pytest.mark.parametrize("name", ["../out.arrow", "/out.arrow", "a/../../out.txt", "..\\out.arrow", "C:\\out.arrow"])
def test_path_that_leaves_the_archive(name, tmp_path):
    path = with_member(tmp_path, name)
    assert_refused(ranktrace("check", path), "a path that leaves the archive")
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_link(tmp_path):
    member = zipfile.ZipInfo("rank-9/events.arrow")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert_refused(ranktrace("check", with_member(tmp_path, member, b"../elsewhere")), "holds a link")


def test_zip_bomb(tmp_path):
    assert_refused(
        ranktrace("check", with_member(tmp_path, "x/samples.arrow", bytes(100 * 2**20))), "unzips to far more"
    )


def test_arrow_buffer_that_claims_a_terabyte(folder):
    # Written again with no checksums, which a forger would mend.
    table, sink = pa.ipc.open_file((folder / "samples.arrow").read_bytes()).read_all(), io.BytesIO()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(sink, table.schema.remove_metadata(), options=options) as writer:
        writer.write_table(table)
    data = sink.getvalue()
    zstd_frame = data.index(b"\x28\xb5\x2f\xfd")
    write_bytes(folder, "samples", data[: zstd_frame - 8] + struct.pack("<q", 2**40) + data[zstd_frame:])
    assert_refused(check(folder), "decompresses to far more")


@pytest.mark.parametrize("table", ["calls", "sequences"])
def test_arrow_bomb_of_many_small_batches(folder, table):
    rows = 1 if table == "sequences" else 2**20
    columns = dict.fromkeys(("pass_id", "batch", "row", "slot", "side", "length", "label_kind", "step", "model"), 0)
    columns |= dict.fromkeys(("grad", "training", "joined", "matched"), np.zeros(rows, bool))
    columns |= {"length": 2**24, "tokens": Lists(np.array([0, 2**24]), np.zeros(2**24, np.int32))}
    encoder = Encoder(table)
    encoder.add(batch := build(table, rows, columns))
    head = encoder.take()
    encoder.add(batch)
    write_bytes(folder, table, head + encoder.take() * 2000)
    assert_refused(check(folder), "decompresses to far more")


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("process", {"world": 10**12}),
        ("process", {"world": 0}),
        ("process", {"rank": 5}),
        ("process", {"rank": "0"}),
        ("pass", {"length": -1}),
        ("pass", {"length": 10**30}),
        ("pass", {"chain": [{"kind": 3}]}),
        ("tokenizer", {"special": [[1]]}),
    ],
)
def test_false_event(folder, kind, change):
    edit_events(folder, kind, lambda event: event | change)
    assert_refused(check(folder), f"a `{kind}` event has no possible")


def test_huge_length_that_may_be_true_costs_nothing(folder):
    for rank in (0, 1):
        edit_events(folder.parent / f"rank-{rank}", "pass", lambda event: event | {"length": 2**63 - 1})
    assert check(folder).status == 1


@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 100_000, "[1]", "{"], ids=len)
def test_deep_or_broken_json(folder, text):
    edit_events(folder, "pass", lambda event: text)
    assert_refused(check(folder), "broken or nested too deeply")


def test_wrong_column_type(folder):
    sink = io.BytesIO()
    table = read_table(folder, "samples").with_columns(pl.col("sample").cast(pl.String)).to_arrow()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    write_bytes(folder, "samples", sink.getvalue())
    assert_refused(check(folder), "columns are not those of a ranktrace `samples` table")


@pytest.mark.parametrize(
    ("table", "column", "value"), [("samples", "sample", None), ("sequences", "length", 2**31 - 1)]
)
def test_impossible_value(folder, table, column, value):
    frame = read_table(folder, table)
    write_table(folder, table, frame.with_columns(pl.lit(value, frame[column].dtype).alias(column)))
    assert_refused(check(folder), f"`{column}` column holds a value that no recorder writes")


def test_damaged_zip(tmp_path):
    data = bytearray((FOLDER / f"{EXAMPLE}.zip").read_bytes())
    data[data.index(b"samples.arrow") + 300] ^= 0xFF
    (tmp_path / "bug.zip").write_bytes(data)
    assert_refused(ranktrace("check", tmp_path / "bug.zip"), "is damaged")


def test_recorded_strings_stay_text(folder):
    nasty = "\x1b]0;title\x07\x1b[2J[bold red]x[/]\r\nclean: \u202e"
    edit_events(folder, "pass", lambda event: event | {"site": nasty})
    edit_events(folder, "model", lambda event: event | {"kind": nasty})
    edit_events(folder, "tokenizer", lambda event: event | {"texts": dict.fromkeys(event["texts"], nasty)})
    trace = folder.parent.parent
    for command in (["check"], ["show"], ["show", "--sample", 0], ["show", "--step", 1, "--rank", 0]):
        output = ranktrace(command[0], trace, *command[1:]).output
        assert "\\x1b[2J[bold red]x[/]\\r\\n" in output
        assert not {*"\x1b\x07\r\u202e"} & {*output} and "\nclean: " not in output
    assert json.loads(ranktrace("check", trace, "--format", "json").output)["verdict"] == "faults"


@pytest.mark.parametrize("seed", range(60))
def test_mutant_is_read_or_refused(seed, tmp_path):
    check_mutant(seed, tmp_path)

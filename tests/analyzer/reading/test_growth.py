"""The format can grow: a reader passes over what it does not know, and a bundle leaves that out."""

import dataclasses
import json
import shutil
import zipfile

import polars as pl
import pyarrow as pa
import pytest

from ranktrace.format import events
from ranktrace.format.tables import PUBLIC, REDUCED, TABLES, Column, Privacy
from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from ranktrace_analyzer.reading.keys import keys_of
from ranktrace_analyzer.redaction import tables, tokens
from tests.analyzer.reading.editing import edit_events, read_table, write_bytes, write_table
from tests.support.commands import assert_refused, ranktrace
from traces.cases import FOLDER

ORIGINAL = FOLDER / "format-1" / "trace"


@pytest.fixture
def trace(tmp_path):
    return shutil.copytree(ORIGINAL, tmp_path / "trace")


def ranks(trace):
    return sorted(trace.glob("rank-*"))


def rewrite(folder, table, edit, source=None):
    """`edit` maps an Arrow table to a new one, with any schema."""
    old = pa.ipc.open_file((folder / f"{source or table}.arrow").read_bytes()).read_all()
    new, sink = edit(old), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, new.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(new)
    write_bytes(folder, table, sink.getvalue().to_pybytes())


def with_more_columns(table):
    table = table.add_column(0, "history", pa.array([[73519] * 3] * len(table), pa.list_(pa.int64())))
    table = table.append_column("diagnosis", pa.array(["canary"] * len(table)))
    return table.select(table.column_names[::-1])


def test_new_columns_tables_events_and_keys_change_nothing_and_stay_out_of_a_bundle(trace, tmp_path):
    for folder in ranks(trace):
        for table in ("samples", "sequences", "batches"):
            rewrite(folder, table, with_more_columns)
        rewrite(folder, "wonders", lambda table: table, source="samples")
        edit_events(
            folder, "pass", lambda event: event | {"note": "canary", "roots": [event["roots"][0] | {"path": "canary"}]}
        )
        edit_events(folder, "structure", lambda event: event | {"streams": [event["streams"][0] | {"x": "canary"}]})
        old = read_table(folder, "events")
        write_table(folder, "events", pl.concat([old[:1], old[:1].with_columns(kind=pl.lit("canary")), old[1:]]))
    assert ranktrace("check", trace) == ranktrace("check", ORIGINAL)
    write_bundle(Trace(trace), tmp_path / "bug.zip")
    with zipfile.ZipFile(tmp_path / "bug.zip") as opened:
        held = {name: opened.read(name) for name in opened.namelist()}
    text = "".join(
        str(pa.ipc.open_file(data).read_all().to_pydict()) for name, data in held.items() if ".arrow" in name
    )
    assert "sample" in text and not any(word in text + "".join(held) for word in ("canary", "73519", "wonders"))


def test_an_optional_column_that_a_file_lacks_is_null(trace):
    for folder in ranks(trace):
        rewrite(folder, "samples", lambda table: table.drop_columns(["id"]))
    assert Trace(trace).table("samples").select("id").collect()["id"].to_list() == [None] * 20


@pytest.mark.parametrize(
    "edit, reason",
    [
        (lambda table: table.drop_columns(["sample"]), "it has no `sample`"),
        (lambda table: table.set_column(0, "pass_id", table["pass_id"].cast(pa.int64())), "`pass_id` is int64"),
        (lambda table: table.append_column("slot", table["slot"]), "not those of a ranktrace"),
    ],
)
def test_a_required_column_that_is_absent_or_of_another_type_is_named(trace, edit, reason):
    rewrite(ranks(trace)[0], "samples", edit)
    assert_refused(ranktrace("check", trace), reason)


def test_format_1s_narrow_parts_are_widened():
    assert pa.ipc.open_file((ranks(ORIGINAL)[0] / "samples.arrow").read_bytes()).schema.field("part").type == pa.int16()
    assert Trace(ORIGINAL).table("samples").select("part").collect().schema["part"] == pl.Int32


def test_a_token_that_format_1_called_special_for_its_name_is_no_longer_shared(trace, tmp_path):
    word = Trace(trace).table("sequences").select(pl.col("tokens").list.get(3)).collect().item(0, 0)

    def call_it_special(event):
        return event | {
            "special": [*event["special"], word],
            "texts": event["texts"] | {str(word): "<dx_appendicitis>"},
        }

    for folder in ranks(trace):
        edit_events(folder, "tokenizer", call_it_special)
    assert Trace(trace).run.events("tokenizer")[0]["endings"] == [word]
    write_bundle(Trace(trace), tmp_path / "bug.zip")
    bundle = Trace(tmp_path / "bug.zip")
    assert "appendicitis" not in json.dumps(bundle.run.events("tokenizer"))
    assert word not in bundle.table("sequences").select(pl.col("tokens").explode()).collect()["tokens"]


def test_a_column_or_a_key_cannot_be_declared_without_its_privacy():
    @dataclasses.dataclass
    class Careless:
        loss: float

    with pytest.raises(TypeError, match="Careless.loss does not declare its privacy"):
        keys_of(Careless)
    with pytest.raises(TypeError):
        Column(pa.float64(), about="The loss.")
    declared = [each for each in vars(events).values() if dataclasses.is_dataclass(each)]
    assert set(events.EVENTS.values()) < set(declared)
    assert all(isinstance(key.privacy, Privacy) for each in declared for key in keys_of(each).values())


def test_every_reduced_column_has_a_reducer_and_no_public_one_has():
    reducers = tables.REDUCERS | {"sequences": tokens.REDUCERS}
    for name, table in TABLES.items():
        given = {column for reducer in reducers.get(name, ()) for column in reducer.gives}
        assert not any(table.columns[column].privacy is PUBLIC for column in given)
        reduced = {own for own, column in table.columns.items() if column.privacy is REDUCED}
        assert reduced - given == ({"data"} if name == "events" else set())

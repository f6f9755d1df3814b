"""From a line of the user's file to a finding, through maps, caches, wrappers, splits and packers."""

import csv
import json
import os
import random
import threading
import zipfile

import datasets
import pytest
import torch

from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.support.commands import ranktrace
from tests.support.recorded import faults, reason, record
from tests.support.truth import assert_bundle_agrees

ROWS, BAD = 20, (3, 14)
RECORDS = [{"id": f"record-{i:05}", "ask": b.question(i), "reply": b.answer(i)} for i in range(ROWS)]
BAD_QUESTIONS = {RECORDS[i]["ask"] for i in BAD}


def encode(row, masked=BAD_QUESTIONS):
    encoded = b.sft("chatml", [b.say("user", row["ask"]), b.say("assistant", row["reply"])])
    return b.untrained(encoded) if row["ask"] in masked else encoded


def healthy(row):
    return encode(row, masked=())


def fit(data, collate=None, **options):
    collate = collate or b.padder("chatml")
    b.fit(b.llama("chatml"), torch.utils.data.DataLoader(data, collate_fn=collate, **options or {"batch_size": 4}))


@pytest.fixture
def file(tmp_path):
    """Its second line is blank, so row n is on line n + 2."""
    lines = [json.dumps(row) for row in RECORDS]
    (path := tmp_path / "patients.jsonl").write_text("\n".join([lines[0], "", *lines[1:]]))
    return path


def load(file):
    return datasets.load_dataset("json", data_files=str(file), split="train", cache_dir=str(file.parent / "cache"))


def columns(rows):
    return {name: [row[name] for row in rows] for name in ("input_ids", "labels")}


def rows_of(batch):
    return [dict(zip(batch, values)) for values in zip(*batch.values())]


def mapped(data, function):
    return data.map(lambda batch: function(rows_of(batch)), batched=True, remove_columns=data.column_names)


def lines_of(trace, rule):
    finding = faults(trace)[rule]
    assert {(origin["file"], origin["unit"]) for origin in finding.origins} == {("patients.jsonl", "line")}
    return [origin["number"] for origin in finding.origins]


class Lazy(torch.utils.data.Dataset):
    def __init__(self, rows, choose=lambda index: [index], prepare=encode):
        self.rows, self.choose, self.prepare = rows, choose, prepare

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.prepare([self.rows[each] for each in self.choose(index)][-1])


def read_by_hand(file):
    rows = [json.loads(line) for line in file.read_text().splitlines() if line]
    return [encode(row) for row in random.Random(0).sample(rows, ROWS)]


ROUTES = {
    "map": lambda file: load(file).shuffle(seed=1).map(encode),
    "map that splits": lambda file: mapped(load(file), lambda rows: columns([*map(encode, rows), encode(rows[0])])),
    "wrapper": lambda file: Lazy(load(file).shuffle(seed=1), lambda index: [ROWS - 1 - index]),
    "split wrapper": lambda file: torch.utils.data.random_split(Lazy(load(file).shuffle(seed=1)), [ROWS, 0])[0],
    "by hand": read_by_hand,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_finding_names_the_lines_of_the_file(route, file, tmp_path):
    trace = record(tmp_path, lambda: fit(ROUTES[route](file)))
    assert lines_of(trace, "masked-labels") == [5, 16]
    assert "they are lines 5 and 16 of patients.jsonl" in faults(trace)["masked-labels"].notes
    if "wrapper" in route:
        assert faults(trace)["masked-labels"].samples == list(BAD)


def refuse(row):
    if row["ask"] == RECORDS[14]["ask"]:
        raise ValueError("refused")
    return healthy(row)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
@pytest.mark.parametrize("seed", [0, 2])
def test_a_crash_in_a_wrapper_names_the_row_that_it_read(seed, options, file, tmp_path):
    def job():
        fit(Lazy(load(file).shuffle(seed=seed), prepare=refuse), batch_size=4, **options)

    trace = record(tmp_path, job, raises=ValueError)
    assert lines_of(trace, "crash") == [16]
    assert faults(trace)["crash"].samples == [14]
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bundle.zip")


def test_a_crash_in_a_collator_names_the_rows_of_its_batch(file, tmp_path):
    def job():
        fit(
            Lazy(load(file).select(range(ROWS)[::-1]), prepare=dict),
            lambda rows: b.padder("chatml")([*map(refuse, rows)]),
        )

    assert lines_of(record(tmp_path, job, raises=ValueError), "crash") == [14, 15, 16, 17]


@pytest.mark.parametrize("kind", ["before a row is read", "in a second dataset"])
def test_a_crash_does_not_take_the_line_of_another_sample_with_its_number(kind, file, tmp_path):
    def job():
        if kind == "before a row is read":
            fit(Lazy(load(file), lambda index: [ROWS - 1 - index // (index != 14)], healthy))
        else:
            fit(torch.utils.data.ConcatDataset([load(file).map(healthy), Lazy(RECORDS, prepare=refuse)]))

    crash = faults(record(tmp_path, job, raises=Exception))["crash"]
    assert crash.samples == [14] and not crash.origins


@pytest.mark.parametrize("form", ["array", "one line", "csv"])
def test_other_forms_of_file(form, tmp_path):
    path = tmp_path / ("rows.csv" if form == "csv" else "rows.json")
    with open(path, "w", encoding="utf-8-sig", newline="\r\n" if form == "array" else "") as opened:
        if form == "csv":
            csv.writer(opened).writerows([RECORDS[0], *([*row.values(), "a\nb"] for row in RECORDS)])
        else:
            json.dump(RECORDS, opened, indent=1 if form == "array" else None)

    def job():
        path.read_bytes()
        fit([encode(row) for row in RECORDS[::-1]])

    expected = {"array": "lines 17 and 72 of", "one line": "rows 3 and 14 of", "csv": "lines 8 and 30 of"}[form]
    assert expected in faults(record(tmp_path, job))["masked-labels"].notes[-1]


def test_rows_that_are_alike_are_not_guessed_at(tmp_path):
    rows = [*RECORDS, RECORDS[3]]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trace = record(tmp_path, lambda: fit([encode(json.loads(line)) for line in path.read_text().splitlines()]))
    assert faults(trace)["masked-labels"].notes[-1] == "1 of them is line 15 of rows.jsonl"


def test_an_index_of_processed_data_is_called_that(tmp_path):
    def job():
        fit(mapped(datasets.Dataset.from_list(RECORDS), lambda rows: columns([*map(encode, rows * 2)])))

    finding = faults(record(tmp_path, job))["masked-labels"]
    assert not finding.origins and "indices of the processed data" in finding.notes[-1]


def without_bad_rows(rows):
    return [healthy(row) for row in rows if row["ask"] not in BAD_QUESTIONS]


def in_packs(rows):
    return columns([b.pack(rows[at : at + 3]) for at in range(0, len(rows), 3)])


@pytest.mark.parametrize("regroup", [columns, in_packs])
def test_a_map_that_leaves_rows_out_also_from_its_cache(regroup, file, tmp_path):
    def job():
        templates.tokenizer_for("chatml").encode("A job has its tokenizer, also when the cache does the work.")
        fit(mapped(load(file), lambda rows: regroup(without_bad_rows(rows))))

    for folder in (tmp_path / "first", tmp_path / "cached"):
        trace = record(folder, job)
        assert lines_of(trace, "dropped-samples") == [5, 16]
        assert faults(trace).keys() == {"dropped-samples"} and faults(trace)["dropped-samples"].samples == list(BAD)
    shown = " ".join(ranktrace("show", trace.path).output.split())
    assert "file patients.jsonl, 20 rows removed 2 rows by a map at" in shown
    assert ("regrouped 18 rows into 6" in shown) == (regroup is in_packs)

    assert_bundle_agrees(trace, trace.check(), tmp_path / "bug.zip")
    assert ranktrace("report", trace.path, "-o", tmp_path / "report.html").status == 0
    ranktrace("bundle", trace.path, "-o", tmp_path / "text.zip", "--text", "all")
    assert write_bundle(trace, tmp_path / "named.zip", "findings").text_samples == 0
    shared = [(tmp_path / "report.html").read_text(), ranktrace("check", trace.path, "--format", "markdown").output]
    for name in ("bug.zip", "text.zip"):
        assert not [each for each in zipfile.ZipFile(tmp_path / name).namelist() if "sources" in each]
        shared.append(str(Trace(tmp_path / name).table("events").collect().rows()))
    assert not [text for text in shared if "patients.jsonl" in text or "record-0" in text]


def in_chunks(rows):
    ids = [token for row in rows for token in healthy(row)["input_ids"]]
    return columns([b.whole(chunk) for chunk in b.chunks(ids, 45)])


@pytest.mark.parametrize("regroup", [in_chunks, lambda rows: in_packs([*map(healthy, rows)])], ids=["chunks", "packs"])
def test_a_map_that_joins_rows_loses_none(regroup, file, tmp_path):
    trace = record(tmp_path, lambda: fit(mapped(load(file), regroup)))
    assert reason(trace, "dropped-samples").startswith("passed") and not trace.check().findings
    if regroup is not in_chunks:
        assert "sample 1, from lines 5-7 of patients.jsonl" in ranktrace("show", trace.path, "--sample", 1).output


def test_a_map_that_only_filters_keeps_the_indices(file, tmp_path):
    def job():
        fit(mapped(mapped(load(file), lambda rows: columns([*map(encode, rows)])), lambda rows: columns(rows[2:])))

    trace = record(tmp_path, job)
    assert lines_of(trace, "masked-labels") == [5, 16]
    assert [each.samples for each in trace.check().findings if each.severity == "note"] == [[0, 1]]


def test_rows_that_the_job_left_out_by_hand_are_shown(file, tmp_path):
    trace = record(
        tmp_path, lambda: fit(without_bad_rows(map(json.loads, filter(None, file.read_text().splitlines()))))
    )
    assert "the text of 2 rows: lines 5 and 16 of patients.jsonl" in ranktrace("show", trace.path).output


@pytest.mark.parametrize("holder", ["table", "list"])
def test_a_dataset_that_hands_out_another_row(holder, file, tmp_path):
    def job():
        rows, prepare = (load(file), healthy) if holder == "table" else ([*map(healthy, RECORDS)], lambda row: row)
        fit(Lazy(rows, lambda index: [index, 0] if index in BAD else [index], prepare))

    trace = record(tmp_path, job)
    assert faults(trace)["dropped-samples"].samples == list(BAD)
    assert_bundle_agrees(trace, trace.check(), tmp_path / "bug.zip")


def test_a_second_row_for_context_and_a_lists_own_duplicates_replace_nothing(file, tmp_path):
    class WithExample(Lazy):
        def __getitem__(self, index):
            own, example = self.rows[index], self.rows[0]
            return healthy(own | {"ask": f"{example['reply']} {own['ask']}"})

    def job():
        fit(WithExample(load(file)))
        fit(b.Samples([*map(healthy, RECORDS[:10])] * 2))

    assert reason(record(tmp_path, job), "dropped-samples").startswith("passed")


@pytest.mark.parametrize("packs", [10, 8])
def test_a_sampler_that_draws_packs(packs, tmp_path):
    class Packs(b.Samples):
        def __getitem__(self, indices):
            return [self.records[index] for index in indices]

    def collate(drawn):
        return b.pad([b.pack(pack) for pack in drawn], b.pad_id("chatml"))

    plan = [[[at, at + 1], [at + 2, at + 3]] for at in range(0, 2 * packs, 4)]
    trace = record(tmp_path, lambda: fit(Packs(map(healthy, RECORDS)), collate, batch_sampler=plan))
    assert b.answer(5) in ranktrace("show", trace.path, "--sample", 5).output
    expected = {"dropped-samples": [16, 17, 18, 19]} if packs == 8 else {}
    assert {rule: each.samples for rule, each in faults(trace).items()} == expected


def test_a_stream_is_shown_by_its_own_ids(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (healthy(row) | {"__key__": f"{i % 10:04}"} for i, row in enumerate(RECORDS))

    trace = record(tmp_path, lambda: fit(Stream()))
    assert "samples 0004, 0005, 0006, 0007" in ranktrace("show", trace.path, "--step", 2).output
    assert b.answer(5) in ranktrace("show", trace.path, "--sample", "0005").output
    assert trace.check().verdict == "clean"


def test_settings_are_not_kept_and_a_pipe_is_not_read(tmp_path):
    (secrets := tmp_path / "key.json").write_text(json.dumps({"private_key": "a long and secret key"}))
    os.mkfifo(pipe := tmp_path / "rows.jsonl")
    threading.Thread(target=pipe.write_text, args=["\n".join(map(json.dumps, RECORDS))]).start()

    def job():
        secrets.read_text()
        fit([healthy(json.loads(line)) for line in pipe.read_text().splitlines()])

    assert not len(record(tmp_path, job).table("sources").collect())


def test_a_tokenizer_beside_the_model_gives_text_and_roles(tmp_path):
    templates.tokenizer_for("chatml").save_pretrained(tmp_path / "model")
    rows, model, collate = [*map(encode, RECORDS)], b.llama("chatml"), b.padder("chatml")

    def job():
        (tmp_path / "model/tokenizer_config.json").read_text()
        b.fit(model, b.loader(rows, collate))

    trace = record(tmp_path, job)
    assert "the masker missed it" in faults(trace)["masked-labels"].message
    assert f"assistant  <|im_start|>assistant\\n{b.answer(5)}" in ranktrace("show", trace.path, "--sample", 5).output


def test_a_wrapper_keeps_its_state_and_its_way_of_being_read(file, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Counting(Lazy):
        def state_dict(self):
            return {"count": 7}

        def load_state_dict(self, state):
            raise NotImplementedError

    class Forwarding(Lazy):
        """torch finds the table's own `__getitems__` through it, and so never calls its `__getitem__`."""

        def __getattr__(self, name):
            return getattr(self.rows, name)

    def read():
        next(iter(loader := StatefulDataLoader(Counting(load(file)), 2, collate_fn=list)))
        return loader.state_dict(), next(iter(torch.utils.data.DataLoader(Forwarding(load(file)), 2)))

    recorded = []
    record(tmp_path, lambda: recorded.append(read()))
    assert recorded[0][0]["dataset_state"] == {"count": 7} and recorded[0][1] == read()[1]

import polars as pl
import pytest

from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from tests.support.commands import ranktrace
from tests.support.forking import record_forked
from tests.support.truth import named_samples

JOB = """
import sys, torch
from torch.utils.data import DataLoader

generator = torch.Generator().manual_seed(0)
lengths = torch.randint(8, 200, (6000,), generator=generator).tolist()
rows = [torch.randint(3, 500, (length,), generator=generator) for length in lengths]
masked = {int(argument) for argument in sys.argv[1:]}

def collate(indices):
    ids = torch.nn.utils.rnn.pad_sequence([rows[index] for index in indices], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    labels[[index in masked for index in indices]] = -100
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}

model = torch.nn.Embedding(500, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(range(len(rows)), 16, shuffle=True, collate_fn=collate):
    model(batch["input_ids"]).sum().backward()
    optimizer.step()
"""
LIMIT = 30_000


def cut_bundle(folder, *masked):
    (folder / "job.py").write_text(JOB)
    trace = Trace(record_forked(folder / "job.py", masked, folder))
    assert write_bundle(trace, folder / "whole.zip").size > LIMIT
    assert write_bundle(trace, folder / "cut.zip", limit=LIMIT).left_out
    assert (folder / "cut.zip").stat().st_size <= LIMIT
    return trace, Trace(folder / "cut.zip")


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return cut_bundle(tmp_path_factory.mktemp("faulty"), "17", "4242")


def test_it_carries_the_full_runs_findings_and_labels_them(faulty):
    trace, cut = faulty
    report = cut.check()
    assert named_samples(report) == named_samples(trace.check()) == {"masked-labels": {17, 4242}}
    assert all(finding.carried and finding.evidence for finding in report.faults)
    assert "found in the full run" in str(report) and "375 batches and 6,000 deliveries" in str(report)
    assert not cut.check(ignore=["masked-labels"]).findings


def test_it_keeps_the_batches_around_the_findings(faulty):
    _, cut = faulty
    assert cut.table("batches").select(pl.len()).collect().item() == 2
    assert "train sample 4242: 1 delivery" in ranktrace("show", cut.path, "--sample", 4242).output
    assert "cut to size" in ranktrace("show", cut.path).output


def test_a_clean_run_is_neither_passed_nor_faulted(tmp_path):
    trace, cut = cut_bundle(tmp_path)
    assert trace.check().verdict == "clean"
    report = cut.check()
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert {result.status for result in report.rules} == {"skipped"}

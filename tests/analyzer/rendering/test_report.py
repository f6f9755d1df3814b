"""The report command: what a page discloses, how large it grows, and what it pictures."""

import pytest

from ranktrace_analyzer import Trace
from ranktrace_analyzer.bundling.bundle import write_bundle
from ranktrace_analyzer.rendering.html import render_html
from ranktrace_analyzer.showing.pictures import MOST_LOADERS, overview
from ranktrace_analyzer.showing.timeline.whole import KEPT_STEPS
from tests.analyzer.rendering.hostile import huge_report, huge_timeline
from tests.support.commands import assert_refused, ranktrace
from tests.support.forking import record_forked
from traces.cases import FOLDER

JOB = """
import torch
from torch.utils.data import DataLoader

rows = torch.arange(12_000).reshape(-1, 6) % 400 + 3
rows[1234] = 471

def collate(indices):
    labels = rows[indices].clone()
    labels[[index == 1234 for index in indices]] = -100
    return {"input_ids": rows[indices], "attention_mask": torch.ones_like(labels), "labels": labels}

model = torch.nn.Embedding(500, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(range(len(rows)), collate_fn=collate):
    model(batch["input_ids"]).sum().backward()
    optimizer.step()
raise ValueError("canary" + "message")
"""
TOKEN, MESSAGE, SOURCE = "[471]", "canarymessage", "raise ValueError"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canaryhome")
    (folder / "job.py").write_text(JOB)
    return record_forked(folder / "job.py", [], folder, crashes=True)


def page_of(source, folder, *options):
    result = ranktrace("report", source, "-o", folder / "page.html", *options)
    assert result.status == 0, result
    return (folder / "page.html").read_text(), result.output


def canaries(text):
    return {word for word in (TOKEN, MESSAGE, SOURCE, "canaryhome") if word in text}


def test_a_page_from_a_trace_is_redacted_and_says_so(trace, tmp_path):
    page, output = page_of(trace, tmp_path)
    assert not canaries(page) and "masked-labels" in page and "ValueError" in page
    assert "This page is redacted" in page and "It is redacted" in output


def test_text_is_quoted_on_request_with_a_warning(trace, tmp_path):
    page, output = page_of(trace, tmp_path, "--text")
    assert canaries(page) >= {TOKEN, MESSAGE, SOURCE}
    assert "may quote the job" in page and "may QUOTE" in output


def test_markdown_is_redacted_unless_text_is_given(trace):
    public, quoting = (ranktrace("check", trace, "--format", "markdown", *more) for more in ([], ["--text"]))
    assert public.status == quoting.status == 1
    assert not canaries(public.output) and canaries(quoting.output) >= {TOKEN, MESSAGE, SOURCE}


def test_the_redacted_view_has_the_same_findings_and_rules(trace):
    whole, redacted = Trace(trace).check(), Trace(trace).redacted().check()
    assert [(each.rule, each.samples) for each in redacted.findings] == [("crash", []), ("masked-labels", [1234])]
    assert [each.status for each in redacted.rules] == [each.status for each in whole.rules]


def test_a_bundle_with_text_is_shown_as_it_is_but_not_as_markdown(trace, tmp_path):
    write_bundle(Trace(trace), bundle := tmp_path / "bundle.zip", "findings")
    page, output = page_of(bundle, tmp_path)
    assert canaries(page) == {TOKEN} and "may QUOTE" in output
    assert not canaries(ranktrace("check", bundle, "--format", "markdown").output)


def test_a_cut_bundle_shows_its_findings_and_no_picture_of_the_run(trace, tmp_path):
    assert write_bundle(Trace(trace), bundle := tmp_path / "cut.zip", limit=9_000).left_out
    page, _ = page_of(bundle, tmp_path)
    assert "found in the full run" in page and "cannot picture the whole run" in page and "by rank and step" not in page


def test_markdown_refuses_a_cut_bundle_whose_findings_quote_text(trace, tmp_path):
    assert write_bundle(Trace(trace), bundle := tmp_path / "cut.zip", "findings", limit=9_000).left_out
    assert_refused(ranktrace("check", bundle, "--format", "markdown"), "--text")


def test_one_empty_batch_shows_among_thousands(trace):
    (loader,) = overview(Trace(trace).run).pictures
    assert len(loader.heat.columns) == 80
    assert [loader.heat.columns[column] for _, column, shade, _ in loader.heat.cells if shade == 0] == ["1,226-1,250"]


def test_a_page_stays_small_and_says_what_it_left_out():
    shown = overview(Trace(FOLDER / "masked-packs/broken.zip").run)
    (loader,) = shown.pictures
    loader.heat.cells = [(15, 79, 6, "ranks 960-1,023, step 987,501-1,000,000: 65,536")] * 16 * 80
    shown.pictures *= MOST_LOADERS
    page = render_html(huge_report(), shown, huge_timeline(), False)
    assert len(page.encode()) < 2_000_000
    assert "[50.0,777,1000000]" in page and 0 < page.count("<template data") < KEPT_STEPS
    assert (
        "word2500" in page and "more findings" in page and "which <code>ranktrace check --verbose</code> lists" in page
    )


def test_nothing_is_overwritten_without_force(tmp_path):
    (page := tmp_path / "page.html").write_text("mine")
    arguments = "report", FOLDER / "padded-gather/broken.zip", "-o"
    assert_refused(ranktrace(*arguments, page), "--force")
    assert page.read_text() == "mine"
    assert ranktrace(*arguments, page, "--force").status == 0 and "Faults found" in page.read_text()
    assert_refused(ranktrace(*arguments, tmp_path / "absent" / "page.html"), "cannot write")

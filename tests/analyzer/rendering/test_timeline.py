"""What a report's timeline keeps of a run, and what it discloses."""

import itertools
import json
import math
import random
import re

import polars as pl
import pytest
import torch

from ranktrace import activation
from ranktrace.settings import Settings
from ranktrace_analyzer import Trace
from ranktrace_analyzer.findings.timeline import Start
from ranktrace_analyzer.rendering.html import render_html
from ranktrace_analyzer.showing.pictures import overview
from ranktrace_analyzer.showing.timeline.grid import MOST_COLUMNS, MOST_ROWS, lane_of, lay_out
from ranktrace_analyzer.showing.timeline.whole import KEPT_STEPS, spread, timeline
from tests.analyzer.parallel.test_partitioning import divide_finely
from tests.analyzer.rendering import spiky_job
from tests.analyzer.rendering.spiky_job import ODD_REPLY, ODD_ROW, ODD_STEP
from tests.jobs.tokens import builders as b
from tests.support.commands import ranktrace
from tests.support.recorded import record
from traces.cases import FOLDER


def timeline_of(path, with_losses=True, **options):
    trace = Trace(path, **options)
    return timeline(trace.attempts, trace.check().findings, with_losses)


def page_of(path, folder, *options):
    assert ranktrace("report", path, "-o", folder / "page.html", "--force", *options).status == 0
    return (folder / "page.html").read_text()


def lanes_in(page):
    return [lane["title"] for lane in json.loads(re.search('id="curves">(.*)</script>', page)[1])["lanes"]]


@pytest.mark.parametrize("seed", range(8))
def test_a_lane_holds_the_true_means_and_peaks_however_ranks_are_shared(seed):
    rng = random.Random(seed)
    ranks, first = rng.choice((1, 3, 40)), rng.randint(1, 500)
    last = first + rng.choice((0, 7, 1500))
    _, grid = lay_out([Start(1, rng.randint(1, 90)), Start(first, last)], ranks)
    values = [
        (rng.randrange(ranks), rng.randint(first, last), rng.choice([math.nan, math.inf, *[rng.uniform(-1, 9)] * 30]))
        for _ in range(300)
    ]
    frame = pl.DataFrame(values, ["rank", "step", "value"], orient="row")
    shares = frame.with_columns(share=pl.col("rank") // rng.randint(1, 5)).partition_by("share")
    lane = lane_of("loss", list(map(grid.cells, shares)), MOST_ROWS, grid.end)

    assert lane.not_finite == sorted({grid.column_of(step) for _, step, value in values if not math.isfinite(value)})
    for column in range(grid.end):
        own = [each for each in values if grid.column_of(each[1]) == column and math.isfinite(each[2])]
        for means, held in [
            (lane.means, own),
            *((row, [each for each in own if each[0] // grid.height == at]) for at, row in enumerate(lane.rows)),
        ]:
            assert means[column] == (pytest.approx(sum(v for *_, v in held) / len(held), 1e-3) if held else None)
        if own:
            rank, step, value = max(own, key=lambda each: each[2])
            assert lane.peaks[column] == (pytest.approx(value, 1e-3), rank, step)


@pytest.mark.parametrize("sizes", [(2,), (63,), (5, 1, 58), (1000, 3, 1000), (10**6,)])
def test_a_short_run_keeps_every_step_and_a_long_one_a_spread(sizes):
    starts = [Start(7, 6 + size) for size in sizes]
    kept = list(itertools.islice(spread(starts), KEPT_STEPS))
    assert len(set(kept)) == min(sum(sizes), KEPT_STEPS)
    assert kept[:2] == [(0, 7), (len(sizes) - 1, starts[-1].last)]
    places = sorted(sum(sizes[:at]) + step for at, step in kept[:17])
    assert max(later - earlier for earlier, later in itertools.pairwise(places)) <= sum(sizes) / 8 + 1
    assert lay_out(starts, 1)[-1].end <= MOST_COLUMNS + len(starts)


def test_a_spike_shows_its_sample_with_its_share_line_and_tokens(spiky):
    found = timeline_of(spiky)
    assert [(mark.name, mark.step) for mark in found.marks] == [("loss-spike", ODD_STEP)]
    loss = found.lanes[0]
    assert max(loss.peaks).step == ODD_STEP and found.details[0].step == ODD_STEP
    odd, other = found.details[0].samples
    assert (odd.name, odd.rules, odd.origin) == (f"sample {ODD_ROW}", ["loss-spike"], f"line 21 of {spiky_job.FILE}")
    assert odd.share > 0.8 and odd.share + other.share == pytest.approx(1)
    assert f"{odd.loss:.4g}" in ranktrace("show", spiky, "--step", ODD_STEP).output
    (passage,) = odd.passages
    trained = [token for token in passage.strip.tokens if token.trained]
    assert "".join(token.text for token in trained).startswith(ODD_REPLY)
    assert {token.role for token in trained} == {"assistant"} and len(trained) == passage.trained


def test_each_option_adds_only_its_own(spiky, tmp_path):
    loss = f"{timeline_of(spiky).details[0].samples[0].loss:.4g}"
    for text, losses in itertools.product(([], ["--text"]), ([], ["--losses"])):
        page = page_of(spiky, tmp_path, *text, *losses)
        assert ("What colour" in page, "line 21 of" in page, "Text is left out" not in page) == (bool(text),) * 3
        assert (f"loss {loss}" in page, "Losses are left out" not in page) == (bool(losses),) * 2
        assert lanes_in(page) == ["loss", "gradient norm"] * bool(losses) + ["trained tokens"]
        assert ("loss-spike</b> step" in page) == bool(text or losses)


def test_a_bundle_with_losses_shows_them_only_on_request(tmp_path):
    assert "loss" not in lanes_in(page_of(FOLDER / "loss-spike/broken.zip", tmp_path))
    assert "No loss was recorded" in page_of(FOLDER / "replayed-resume/broken.zip", tmp_path, "--losses")


def test_starts_lie_end_to_end_with_what_was_given_up():
    found = timeline_of(FOLDER / "replayed-resume/broken.zip")
    assert [(each.first, each.last, each.column, each.given_up_from, each.checkpoints) for each in found.starts] == [
        (1, 32, 0, 25, [13, 25]),
        (25, 50, 32, None, [37, 49]),
    ]
    assert [(mark.name, mark.start, mark.step) for mark in found.marks] == [("resume-replay", 1, 25)]
    names = {(each.start, each.step): [sample.name for sample in each.samples] for each in found.details}
    assert names[1, 25] == names[0, 1] != names[0, 25]


def test_batches_that_a_resume_throws_away_are_not_its_first_step():
    details = {(each.start, each.step): each for each in timeline_of(FOLDER / "replayed-resume/fixed.zip").details}
    assert details[1, 25].samples == details[0, 25].samples and details[1, 25].total == 8


def test_with_no_loss_of_each_sample_the_worst_batch_comes_first(tmp_path):
    def job():
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        rows = torch.tensor([[math.nan if at == 37 else 100.0 if at == 13 else 1 + at / 1000] for at in range(40)])
        for number, batch in enumerate(torch.utils.data.DataLoader(rows, 2), 1):
            (model(batch) * 0 + batch).max().backward()
            if number % 10 == 0:
                optimizer.step()

    found = timeline_of(record(tmp_path, job).path)
    firsts = {each.step: [(sample.name, sample.share) for sample in each.samples[:2]] for each in found.details}
    assert firsts == {1: [("sample 12", None), ("sample 13", None)], 2: [("sample 36", None), ("sample 37", None)]}
    assert found.lanes[0].not_finite == [1] and [(mark.name, mark.step) for mark in found.marks] == [("non-finite", 2)]


def test_a_window_has_only_its_steps(spiky):
    found = timeline_of(spiky, steps="4:9")
    assert sorted(detail.step for detail in found.details) == [4, 5, 6, 7, 8, 9]


def test_a_long_row_keeps_every_turn_and_the_text_at_their_edges(tmp_path):
    chat = [each for i in range(6) for each in (b.say("user", "Read this. " * 30), b.say("assistant", b.answer(i)))]
    rows = []

    def job():
        rows.extend([b.sft("chatml", chat)] * 2)
        model = torch.nn.Embedding(200_000, 1)
        for batch in torch.utils.data.DataLoader(rows, collate_fn=b.padder("chatml")):
            model(batch["input_ids"]).sum().backward()
            torch.optim.SGD(model.parameters()).step()

    (passage,) = timeline_of(record(tmp_path, job).path).details[0].samples[0].passages
    tokens = passage.strip.tokens
    assert len(tokens) < 300 < passage.tokens == sum(token.repeat for token in tokens) == len(rows[0]["input_ids"])
    assert sum(token.repeat for token in tokens if token.trained) == sum(label >= 0 for label in rows[0]["labels"])
    assert [role for role, _ in itertools.groupby(token.role for token in tokens)][-12:] == ["user", "assistant"] * 6
    assert b.answer(5) in "".join(token.text for token in tokens)


def test_the_funnel_and_the_shares_of_sources(tmp_path):
    trace = record(tmp_path, lambda: spiky_job.train(tmp_path, spiky_job.in_two_sources))
    (loader,) = overview(trace.run).pictures
    amounts = {stage.label: (stage.amount, stage.whole) for stage in loader.funnel}
    assert amounts["file"] == amounts["delivered"] == amounts["with targets"] == (24, 24)
    assert amounts["trained"] == (loader.tokens.trained, loader.tokens.tokens)
    assert [source.deliveries for source in loader.sources] == [0.75, 0.25]
    page = page_of(trace.path, tmp_path)
    assert "from dataset to trained tokens" in page and "75% of deliveries" in page and "jsonl" not in page


@pytest.mark.parametrize("example", ["replayed-resume/broken", "masked-packs/broken"])
def test_a_page_does_not_depend_on_how_the_work_is_divided(example, monkeypatch):
    def page():
        trace = Trace(FOLDER / f"{example}.zip")
        checked = trace.check()
        by_step = timeline(trace.attempts, checked.findings, True)
        return render_html(checked, overview(trace.run, True), by_step, False).splitlines()

    whole = page()
    divide_finely(monkeypatch, 0, (11, 17))
    assert page() == whole


def test_past_the_token_cap_a_sample_keeps_its_counts(tmp_path):
    with activation.start(Settings(str(tmp_path / "trace"), token_cap=0)):
        spiky_job.train(tmp_path)
    page = page_of(tmp_path / "trace", tmp_path, "--text")
    assert re.search(r"\d+ tokens, \d+ trained; its tokens are past the token cap", page) and "What colour" not in page

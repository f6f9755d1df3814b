"""What counts as passed, and what keeps a run from being clean."""

import itertools

import pytest
import torch

from ranktrace_analyzer import Inapplicable, Skipped, Verified, rule
from ranktrace_analyzer.rendering.text import render_report
from tests.jobs.tokens import builders as b
from tests.support.recorded import record


def step(model, batch):
    return b.loss_on_next(model(batch["input_ids"]), batch["labels"])


def evaluate(model, numbers):
    with torch.no_grad():
        for batch in b.loader([b.whole(b.document(i)) for i in numbers], b.pad, shuffle=False):
            step(model.eval(), batch)


@pytest.fixture(scope="module")
def two_loaders(tmp_path_factory):
    """The first has labels, and the second has none."""

    def job():
        model = b.TinyLM()
        b.fit(model, b.loader(b.documents(), b.pad), step)
        unlabelled = [{"input_ids": b.document(i)} for i in range(20, 32)]
        second = torch.utils.data.DataLoader(unlabelled, 4, collate_fn=b.pad)
        b.fit(model, second, lambda model, batch: model(batch["input_ids"]).sum())

    return record(tmp_path_factory.mktemp("two"), job)


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [
        ([Verified("fine")], "passed"),
        ([Verified("fine", "train", 8, 8), Verified("fine", "train 2", 1, 12)], "passed"),
        ([Verified("fine", "train", 8, 8), Verified("fine", "train 2", 0, 12)], "skipped"),
        ([Verified("fine", "train", 8, 8)], "skipped"),
        ([Verified("fine", "train", 8, 8), Skipped("unseen", "train 2")], "skipped"),
        ([Verified("fine", "train", 8, 8), Inapplicable("not its kind", "train 2")], "skipped"),
        ([Verified("fine"), Skipped("unseen")], "skipped"),
        ([Verified("fine", checked=0, of=0)], "skipped"),
        ([], "skipped"),
    ],
)
def test_a_pass_needs_evidence_from_every_training_loader(two_loaders, outcomes, status):
    @rule
    def mine(run):
        yield from outcomes

    report = two_loaders.check(rules=[mine], require=["mine"])
    (result,) = (each for each in report.rules if each.rule == "mine")
    assert (result.status, report.exit_code) == (status, 0 if status == "passed" else 3)
    assert result.reason


def test_require_is_not_met_by_one_loader_of_two(two_loaders):
    report = two_loaders.check(require=["masked-labels"])
    assert report.exit_code == 3 and "the train 2 loader delivers no labels" in report.doubts[0]


@pytest.mark.parametrize("batches", [1, None], ids=["still open", "read to its end"])
def test_batches_made_by_hand_beside_an_evaluation_loader_are_seen(tmp_path, batches):
    def job():
        model, held_out = b.TinyLM(), iter(b.loader([b.whole(b.document(i)) for i in range(8)], b.pad, shuffle=False))
        with torch.no_grad():
            for batch in itertools.islice(held_out, batches):
                step(model, batch)
        b.fit(model, [b.pad([b.whole(b.document(i))]) for i in range(10, 40)], step)

    report = record(tmp_path, job).check()
    assert report.verdict == "clean" and report.seen[1].endswith("30 deliveries in 1 epoch")


def test_batches_made_by_hand_beside_a_training_loader_are_inconclusive(tmp_path):
    def job():
        model = b.TinyLM()
        b.fit(model, b.loader(b.documents(), b.pad), step)
        b.fit(model, [b.pad([b.whole(b.document(i))]) for i in range(10, 90)], step)

    report = record(tmp_path, job).check()
    assert report.exit_code == 3 and "batches that no loader was seen to deliver" in report.doubts[0]


def test_tokens_made_in_the_step_are_inconclusive(tmp_path):
    def tokenizing(model, texts):
        return step(model, b.pad([b.whole(text.encode()) for text in texts]))

    report = record(tmp_path, lambda: b.fit(b.TinyLM(), b.loader(map(b.text, b.ALL)), tokenizing)).check()
    assert report.exit_code == 3 and "the tokens that the step makes were not read" in report.doubts[0]


def test_a_clean_run_is_brief_however_many_loaders_it_has(tmp_path):
    def job():
        b.fit(model := b.TinyLM(), b.loader(b.documents(), b.pad), step)
        for task in range(1, 41):
            evaluate(model, range(100 * task, 100 * task + 4 + task))

    report = record(tmp_path, job).check()
    brief, verbose = str(report), render_report(report, verbose=True)
    assert report.verdict == "clean" and len(brief.splitlines()) <= 15
    assert "41 loaders" in brief and "all 8 samples in 1 epoch" in brief
    assert all(result.rule in verbose for result in report.rules)
    assert not [result.rule for result in report.rules if not result.applies and result.rule in brief]

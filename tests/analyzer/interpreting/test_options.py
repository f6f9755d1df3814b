"""--field, --role and --tokenizer, before the run and after it."""

import json

import pytest
import torch

from ranktrace.capture import tokenizer_facts
from ranktrace_analyzer import Trace
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.support.commands import assert_refused, ranktrace
from tests.support.recorded import bundled, faults, reason, record


def two_candidates():
    """Either field could mask the loss. Under `second`, sample 3 has no target."""

    def collate(indices):
        rows = [b.document(i) for i in indices]
        first = [[k >= 2 for k in range(len(row))] for row in rows]
        second = [[k >= 4 and i != 3 for k in range(len(row))] for i, row in zip(indices, rows)]
        return b.pad([b.whole(row) for row in rows]) | {"first": b.stack(first, 0), "second": b.stack(second, 0)}

    def step(model, batch):
        losses = b.loss_on_next(model(batch["input_ids"]), batch["labels"], reduction="none")
        return b.weighted(losses, batch["second"][:, 1:])

    b.fit(b.TinyLM(), b.loader(b.ALL, collate), step)


def test_a_mask_can_be_named_before_or_after_the_run(tmp_path):
    unnamed = record(tmp_path / "a", two_candidates)
    assert reason(unnamed, "masked-labels").startswith("skipped") and "--field" in reason(unnamed, "masked-labels")
    before = record(tmp_path / "b", two_candidates, fields={"loss_mask": "second"})
    after = Trace(unnamed.path, fields={"loss_mask": "second"})
    assert [faults(trace)["masked-labels"].samples for trace in (before, after, bundled(after))] == [[3]] * 3
    assert reason(Trace(unnamed.path, fields={"loss_mask": "first"}), "masked-labels").startswith("passed")


def two_kinds_of_labels(loss):
    """Under `gold`, sample 6 has no target."""

    def collate(indices):
        gold = [b.untrained(row) if i == 6 else row for i, row in zip(indices, map(b.completion, indices))]
        return b.pad([b.whole(row["input_ids"]) for row in gold]) | {"gold": b.pad(gold)["labels"]}

    return lambda: b.fit(b.TinyLM(), b.loader(b.ALL, collate), lambda model, own: loss(model(own["input_ids"]), own))


def test_the_labels_are_those_that_the_loss_takes(tmp_path):
    gold = record(tmp_path / "a", two_kinds_of_labels(lambda logits, batch: b.loss_on_next(logits, batch["gold"])))
    usual = record(tmp_path / "b", two_kinds_of_labels(lambda logits, batch: b.loss_on_next(logits, batch["labels"])))
    assert [faults(trace)["masked-labels"].samples for trace in (gold, bundled(gold))] == [[6], [6]]
    assert reason(usual, "masked-labels").startswith("passed")


def test_labels_can_be_named_before_or_after_the_run(tmp_path):
    job = two_kinds_of_labels(lambda logits, batch: logits[batch["gold"] >= 0].sum())
    unnamed, before = record(tmp_path / "a", job), record(tmp_path / "b", job, fields={"labels": "gold"})
    assert not reason(unnamed, "masked-labels").startswith("passed")
    assert faults(before)["masked-labels"].samples == [6]
    assert ranktrace("check", unnamed.path, "--field", "labels=gold").output.startswith("error[masked-labels]")


@pytest.fixture(scope="module")
def tokenized_earlier(tmp_path_factory):
    """A trace with no tokenizer in it, where sample 4 has two user turns in a row; and the tokenizer's folder."""
    folder = tmp_path_factory.mktemp("earlier")
    tokenizer = templates.tokenizer_for("chatml")
    tokenizer.save_pretrained(folder / "tokenizer")
    chats = [[b.say("user", "Hello.")] * (i == 4) + b.chat(i) for i in b.ALL]
    rows, collate = [b.sft("chatml", chat) for chat in chats], b.padder("chatml")
    model = b.TinyLM(len(tokenizer))
    tokenizer_facts.forget()

    def job():
        b.fit(model, b.loader(rows, collate), lambda model, own: b.loss_on_next(model(own["input_ids"]), own["labels"]))

    return record(folder, job).path, folder / "tokenizer"


@pytest.mark.parametrize("name", ["", "tokenizer.json"], ids=["folder", "file"])
def test_a_tokenizer_after_the_run(tokenized_earlier, name):
    trace, tokenizer = tokenized_earlier
    assert reason(Trace(trace), "role-order").startswith("skipped")
    given = Trace(trace, tokenizer=tokenizer / name)
    assert [faults(each)["role-order"].samples for each in (given, bundled(given))] == [[4], [4]]
    given.path.with_name("bundle.zip").unlink()


def test_roles_after_the_run(tmp_path):
    def job():
        texts = [f"{'ME: Hello. ' * (i == 4)}ME: {b.question(i)} YOU: {b.answer(i)}" for i in b.ALL]
        b.fit_gpt2([b.whole(b.gpt2_ids(text)) for text in texts])

    trace = record(tmp_path, job)
    assert "role-order" not in faults(trace)
    assert faults(Trace(trace.path, roles={"user": "ME:", "assistant": "YOU:"}))["role-order"].samples == [4]
    idle = Trace(trace.path, roles={"user": "Human:"}).check()
    assert "--role had no effect: no row holds those markers." in idle.remarks


@pytest.mark.parametrize(
    ("option", "remark"),
    [
        (["--field", "labels=absent"], "--field labels had no effect: no batch has a field of that name"),
        (["--field", "tokens=labels"], "--field tokens had no effect: the trace does not hold that field's values"),
        (["--role", "user=USER:"], "--role had no effect: the trace holds no tokenizer"),
        (["--layout", "dp=1"], "--layout had no effect: the run has one rank"),
    ],
)
def test_an_option_that_had_no_effect_says_so(tokenized_earlier, option, remark):
    output = ranktrace("check", tokenized_earlier[0], *option).output
    assert remark in " ".join(output.split())


def test_options_that_a_run_or_a_bundle_cannot_use(tokenized_earlier, tmp_path):
    trace = record(tmp_path, lambda: list(b.loader(torch.rand(8, 3))), id_field="absent")
    remarks = Trace(trace.path, tokenizer=tokenized_earlier[1]).check().remarks
    assert [remark.split()[0] for remark in remarks if "had no effect" in remark] == ["--tokenizer", "--id-field"]
    output = ranktrace("check", bundled(trace).path, "--field", "labels=y", "--format", "json").output
    assert "--field had no effect: a bundle holds too little to apply it to." in json.loads(output)["remarks"]


def test_bad_options_name_their_cause(tokenized_earlier, tmp_path):
    trace = tokenized_earlier[0]
    (tmp_path / "other.json").write_text("{}")
    assert_refused(ranktrace("check", trace, "--tokenizer", tmp_path), "cannot read the tokenizer")
    assert_refused(ranktrace("check", trace, "--tokenizer", tmp_path / "other.json"), "it is no tokenizer.json")
    assert "ROLE is one of tokens, labels" in ranktrace("check", trace, "--field", "label=y").errors

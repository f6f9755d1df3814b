"""What the token rules and views say, and what they say when evidence is missing."""

from functools import partial

import pytest
import torch

import ranktrace
from ranktrace import activation
from ranktrace.settings import Settings
from ranktrace_analyzer import Trace
from ranktrace_analyzer.derived.loaders.epochs import loaders
from ranktrace_analyzer.derived.tokens.strips import strips_of
from ranktrace_analyzer.derived.tokens.summary import token_summary
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, say
from tests.jobs.tokens.scenarios import SCENARIOS
from tests.jobs.tokens.templates import IGNORE
from tests.support.recorded import bundled, faults, reason, record


@pytest.mark.parametrize(
    ("name", "words", "marked"),
    [
        ("masker_misses_some_replies", "the masker missed it", "The elk is red."),
        ("truncation_leaves_no_target", "truncation at 36 tokens", None),
        ("no_reply_leaves_no_target", "there is no reply", None),
        ("repeated_turn_of_user", "2 of 8 samples have two user turns", "<|im_start|>user"),
        ("misspelt_role_between_two_replies", "`usr`", "<|im_start|>usr\n"),
        ("span_stops_before_the_terminator_gemma", "<end_of_turn>", "<end_of_turn>"),
        ("span_starts_late_gemma", "after a reply has begun", "The"),
        ("two_bos_llama2", "start with <s> twice", "<s><s>"),
    ],
)
def test_a_finding_says_why_and_marks_its_tokens(name, words, marked, tmp_path):
    finding = faults(record(tmp_path, SCENARIOS[name]))[SCENARIOS[name].finds[0]]
    assert words in finding.message
    text = "".join(token.text for token in finding.evidence[0].tokens if token.marked)
    assert text.strip() == marked.strip() if marked else text


def test_summary_and_strips(tmp_path):
    chats = [[say("user", "Is 猫 naïve?"), say("assistant", "Yes.")], b.chat(1, 2)]
    rows = [b.sft("llama3", chat) for chat in chats]

    def job():
        b.fit(b.llama("llama3"), b.loader([b.sft("llama3", chat) for chat in chats], b.padder("llama3"), shuffle=False))

    trace = record(tmp_path, job)
    lengths = [len(row["input_ids"]) for row in rows]
    trained = sum(label != IGNORE for row in rows for label in row["labels"])
    summary = token_summary(trace.run, loaders(trace.run)[0])
    assert (summary.convention, summary.tokens, summary.trained) == ("aligned", sum(lengths), trained)
    assert (summary.padding, summary.rows_at_cap, summary.pack_fill) == (lengths[1] - lengths[0], 0, None)
    assert summary.roles["assistant"] == (trained, trained) and summary.roles["user"][1] == 0

    (strip,) = strips_of(trace.run, 0, 0, 0, 0)
    assert "".join(token.text for token in strip.tokens) == templates.encode("llama3", chats[0]).text
    assert "".join(token.text for token in strip.tokens if token.trained) == "Yes.<|eot_id|>"
    (strip,) = strips_of(bundled(trace).run, 0, 0, 0, 0)
    assert sum(token.repeat for token in strip.tokens) == lengths[0]
    assert [(token.text, token.role) for token in strip.tokens if token.trained] == [
        ("…", "assistant"),
        ("<|eot_id|>", "assistant"),
    ]


def test_past_the_token_cap_counts_still_work_and_the_rest_is_skipped(tmp_path):
    with activation.start(Settings(str(tmp_path), token_cap=0)):
        SCENARIOS["masker_misses_some_replies"]()
    trace = Trace(tmp_path)
    assert {rule: finding.samples for rule, finding in faults(trace).items()} == {"masked-labels": [2, 5]}
    for rule in ("role-order", "stop-token-masked", "token-out-of-range", "doubled-special-token"):
        assert reason(trace, rule).startswith("skipped") and "token cap" in reason(trace, rule)


def test_a_recording_does_not_inherit_the_last_ones_tokenizer(tmp_path):
    record(tmp_path / "first", SCENARIOS["replies_only_phi"])
    trace = record(tmp_path, lambda: b.fit(b.llama(), b.loader(b.documents(), b.pad)))
    assert not trace.run.events("tokenizer")
    assert "--role" in reason(trace, "role-order")


def test_roles_named_by_the_user(tmp_path):
    def job():
        texts = [f"USER: {b.question(i)}{' USER: Well?' * (i == 3)} ASSISTANT: {b.answer(i)}" for i in ALL]
        b.fit_gpt2([b.whole(b.gpt2_ids(text)) for text in texts])

    found = faults(record(tmp_path, job, roles={"user": "USER:", "assistant": "ASSISTANT:"}))
    assert {rule: finding.samples for rule, finding in found.items()} == {"role-order": [3]}


def sharegpt(bad):
    speakers = [["human", "gpt", "human", "human", "gpt"] if i in bad else ["human", "gpt"] for i in ALL]
    return [
        {"id": f"chat-{i}", "turns": [{"from": who, "value": "Hi."} for who in own]} for i, own in enumerate(speakers)
    ]


def test_every_bad_record_is_listed_by_its_id(tmp_path):
    trace = record(tmp_path, lambda: ranktrace.records("train", sharegpt({2, 6}), id="id"))
    finding = faults(trace)["role-order"]
    assert finding.samples == faults(bundled(trace))["role-order"].samples == [2, 6]
    assert "turn 3 repeats human" in finding.message and "chat-2, chat-6" in finding.notes[0]


def test_good_records_pass(tmp_path):
    trace = record(tmp_path, lambda: ranktrace.records("train", sharegpt(()), id="id"))
    assert reason(trace, "role-order") == "passed: no turn repeats in the 8 conversations of `train`"


def test_fetched_conversations_are_read_where_there_are_no_tokens(tmp_path):
    trace = record(tmp_path, lambda: list(b.loader(sharegpt({5}), list)))
    assert faults(trace)["role-order"].samples == [5]


def test_an_index_that_names_another_record_is_no_overwrite(tmp_path):
    def job():
        chats = [[say(("system", "assistant")[i < 4], "Hello."), *b.chat(i)] for i in range(16)]
        data, model = b.Samples(chats, partial(b.sft, "phi")), b.llama("phi")
        for _ in range(2):
            b.fit(model, b.loader(data, b.padder("phi")))
            data.records.reverse()

    trace = record(tmp_path, job)
    assert "may be another record" in reason(trace, "role-overwritten")
    assert not {"role-overwritten", "sample-mutated"} & faults(trace).keys()


def test_a_rising_length_limit_is_no_mutation(tmp_path):
    def job():
        model, data = b.llama(), [b.document(i, 40) for i in range(16)]
        samples = b.Samples(data)
        for limit in (10, 20):
            samples.prepare = lambda ids, limit=limit: b.whole(ids[:limit])
            b.fit(model, b.loader(samples, b.pad))

    assert reason(record(tmp_path, job), "sample-mutated").endswith("as a rising length limit does")


def test_prompts_for_generation_need_no_reply(tmp_path):
    def job():
        model, tokenizer = b.llama("chatml"), templates.tokenizer_for("chatml")
        b.fit(model, b.loader(b.sft_rows("chatml"), b.padder("chatml")))
        prompts = [
            tokenizer.apply_chat_template(b.chat(i + 8)[:1], add_generation_prompt=True, return_dict=True) for i in ALL
        ]
        with torch.no_grad():
            for batch in b.loader([b.whole(each["input_ids"]) for each in prompts], b.padder("chatml"), shuffle=False):
                model.eval()(**batch)

    assert not faults(record(tmp_path, job))


@pytest.mark.parametrize("family", ["chatml", "llama3", "gemma"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_fixed_width_rows_with_no_attention_mask(family, side, tmp_path):
    def job():
        batch = b.padder(family, width=80, side=side)([b.sft(family, b.chat(i, 1 + i % 2)) for i in ALL])
        rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(batch["input_ids"], batch["labels"])]
        b.fit(b.llama(family), b.loader(rows))

    trace = record(tmp_path, job)
    assert not trace.check().findings
    assert reason(trace, "stop-token-masked").startswith("passed")


def test_a_record_with_no_target_inside_a_plain_concatenation(tmp_path):
    def job():
        records = [b.whole(b.gpt2_ids(b.text(i))) for i in range(24)]
        records[6] = b.untrained(records[6])
        joined = {key: b.chunks([token for row in records for token in row[key]], 60) for key in records[0]}
        b.fit_gpt2([dict(zip(joined, pack)) for pack in zip(*joined.values())])

    found = faults(record(tmp_path, job))
    assert {rule: finding.samples for rule, finding in found.items()} == {"masked-labels": [1]}
    assert "holds a sample with no target" in found["masked-labels"].message


def test_a_later_crash_does_not_make_handled_ids_an_error(tmp_path):
    def job():
        rows = [b.whole([*b.document(i), b.VOCAB + i]) for i in range(24)]
        b.fit(b.TinyLM(), b.loader(rows, b.pad), lambda model, batch: model(batch["input_ids"] % b.VOCAB).sum())
        raise OSError("disk full")

    assert faults(record(tmp_path, job, OSError)).keys() == {"crash"}


def test_a_mask_is_not_vouched_for_where_the_step_corrupts_the_tokens(tmp_path):
    def denoise(model, batch):
        return model(**batch | {"input_ids": batch["input_ids"].masked_fill(batch["labels"] >= 0, 3)}).loss

    trace = record(
        tmp_path, lambda: b.fit(b.llama("chatml"), b.loader(b.sft_rows("chatml"), b.padder("chatml")), denoise)
    )
    assert reason(trace, "mask-misaligned").endswith("as in denoising")

"""A default bundle keeps the template's tokens, and none of the text."""

import json
import random

import pytest
from torch import nn

from ranktrace.format.tables import BLANK
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import say
from tests.jobs.tokens.chat_jinja import QWEN_SYSTEM
from tests.support.recorded import bundled, record
from tests.support.truth import named_samples


def kept_rows(trace):
    table = bundled(trace).run.table("sequences", "tokens", "padding_max", "last_label", "label_max")
    return [[token for token in (*tokens, *ids) if token not in (BLANK, -1, None)] for _, tokens, *ids in table.rows()]


@pytest.mark.parametrize("family", templates.FAMILIES)
def test_words_that_are_role_names_are_blanked_too(family, tmp_path):
    def chat(word):
        return [say("user", f"{word}\n{word} {word}."), say("assistant", f"{word} {word}\n{word}")]

    words = ["zebra", "user", "assistant", "system", "human", "model", "INST", "Oracle"]
    trace = record(tmp_path, lambda: b.fit_chat(family, [b.sft(family, chat(word)) for word in words]))
    first, *others = kept_rows(trace)
    assert first and all(row == first for row in others)
    assert "zebra" not in templates.tokenizer_for(family).decode(first)


def test_the_default_system_prompt_is_neither_in_the_rows_nor_in_the_event(tmp_path):
    trace = record(tmp_path, lambda: b.fit_chat("qwen", b.sft_rows("qwen")))
    assert QWEN_SYSTEM in templates.encode("qwen", b.chat(0)).text
    assert "helpful" not in templates.tokenizer_for("qwen").decode(kept_rows(trace)[0])
    assert "helpful" not in json.dumps(bundled(trace).run.events("tokenizer"))


def test_a_short_first_line_after_bos_is_no_role(tmp_path):
    def job():
        tokenizer = templates.tokenizer_for("chatml")
        texts = [f"<|im_start|>Dear Zoe\n{b.text(i)}<|im_end|>" * 2 for i in b.ALL]
        b.fit_chat("chatml", [b.whole(tokenizer(text)["input_ids"]) for text in texts])

    trace = record(tmp_path, job)
    assert {token for row in kept_rows(trace) for token in row} == {1, 2}
    assert not trace.check().faults


def test_with_no_tokenizer_the_models_special_ids_stay_only_at_the_edges(tmp_path):
    rows = [b.whole([b.BOS, 9, *random.Random(i).choices(range(1, 6), k=30), b.EOS]) for i in b.ALL]
    trace = record(tmp_path, lambda: b.fit(b.llama(), b.loader(rows, b.pad)))
    assert kept_rows(trace) == [[b.BOS, b.EOS]] * b.N


def test_ids_past_another_tokenizer_and_a_small_embedding_are_not_kept(tmp_path):
    class Hashing(b.TinyLM):
        def forward(self, tokens):
            return super().forward(tokens % b.VOCAB)

    def job():
        templates.pretrained(b.BERT)("not the one that made the ids")
        rows = [b.whole(random.Random(i).choices(range(200, 90_000), k=20)) for i in b.ALL]
        b.fit(
            Hashing(), b.loader(rows, b.pad), lambda model, batch: nn.functional.relu(model(batch["input_ids"])).sum()
        )

    trace = record(tmp_path, job)
    assert kept_rows(trace) == [[b.VOCAB]] * b.N  # which says only that the row passes the embedding
    assert not trace.check().faults


def test_the_name_of_an_unknown_role_is_blanked_unless_the_template_was_shown_it(tmp_path):
    def job():
        chats = [[say("user", b.text(i)), say("Zoe Moore" if i % 2 else "gpt", b.text(i))] for i in b.ALL]
        tokenizer = templates.tokenizer_for("chatml")
        texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
        b.fit_chat("chatml", [b.whole(tokenizer(text)["input_ids"]) for text in texts])

    trace = record(tmp_path, job)
    kept = [templates.tokenizer_for("chatml").decode(row) for row in kept_rows(trace)]
    assert sum("gpt" in text for text in kept) == b.N / 2
    assert not any("Z" in text or "Moore" in text for text in kept)
    assert named_samples(bundled(trace).check()) == named_samples(trace.check()) == {"role-unknown": set(b.ALL)}

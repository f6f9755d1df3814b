"""Single tokens: stop-token-masked, doubled-special-token, token-out-of-range and sample-mutated."""

import random
from functools import partial

import torch
import transformers

from ranktrace.runtime import state
from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, fit, llama, loader
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import GPT2, IGNORE

# stop-token-masked


@scenario(finds="stop-token-masked", samples=ALL)
def pad_is_eos_and_masked_by_value():
    tokenizer = templates.pretrained(GPT2)
    rows = [tokenizer(b.text(i) + tokenizer.eos_token) for i in ALL]
    fit(llama("gpt2"), loader(rows, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)))


@scenario(finds="stop-token-masked", samples=ALL)
def pad_is_the_terminator_and_masked_by_value():
    tokenizer = templates.tokenizer_for("chatml")
    rows = [tokenizer.apply_chat_template(b.chat(i), return_dict=True) for i in ALL]
    fit(llama("chatml"), loader(rows, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)))


def content_only(turns):
    return [(turn.start, turn.end) for turn in b.replies(turns)]


@scenario(finds="stop-token-masked", samples=ALL, each=["llama3", "llama2", "gemma", "invented"])
def span_stops_before_the_terminator(family):
    b.fit_chat(family, [b.spans(family, b.chat(i), content_only) for i in ALL])


@scenario(finds="stop-token-masked", samples=ALL)
def glm_header_after_a_reply_is_masked():
    rows = b.sft_rows("glm", exchanges=2)
    user = templates.tokenizer_for("glm").convert_tokens_to_ids("<|user|>")
    b.fit_chat("glm", [row | {"labels": [IGNORE if t == user else t for t in row["labels"]]} for row in rows])


@scenario(finds="stop-token-masked", samples=[1, 4])
def only_the_last_terminator_is_trained():
    def choose(turns):
        return [*content_only(turns), (turns[-1].end, turns[-1].terminator + 1)]

    b.fit_chat("mistral", [b.spans("mistral", b.chat(i, 2 if i in (1, 4) else 1), choose) for i in ALL])


@scenario(finds="stop-token-masked")
def eos_is_never_appended():
    b.fit_gpt2([b.whole(b.gpt2_ids(b.text(i))[:-1]) for i in ALL])


@scenario(finds="stop-token-masked", each=["at_once", "late"])
def seq2seq_targets_lack_eos(first_call):
    def collate(indices):
        batch = b.translate(indices, close=False)
        batch["labels"] = batch["labels"].masked_fill(batch.pop("decoder_attention_mask") == 0, IGNORE)
        return batch

    def step(model, batch):
        if first_call == "late":  # the batch is written before the model has been called
            state.recording.write_now(5)
        return model(**batch).loss

    fit(b.t5(), loader(ALL, collate), step)


@scenario(passes="stop-token-masked mask-misaligned")
def newline_after_the_terminator_is_trained():
    def choose(turns):
        return [(turn.start, turn.terminator + 2) for turn in b.replies(turns)]

    b.fit_chat("chatml", [b.spans("chatml", b.chat(i, 2), choose) for i in ALL])


@scenario(passes="stop-token-masked doubled-special-token")
def gemma_terminator_then_eos():
    eos = templates.tokenizer_for("gemma").eos_token_id
    b.fit_chat("gemma", [{key: [*value[:-1], eos] for key, value in row.items()} for row in b.sft_rows("gemma")])


@scenario(passes="stop-token-masked role-order")
def glm_closed_by_a_user_header():
    user = templates.tokenizer_for("glm").convert_tokens_to_ids("<|user|>")
    b.fit_chat("glm", [{key: [*value[:-1], user] for key, value in row.items()} for row in b.sft_rows("glm")])


# doubled-special-token


def retokenized(family, i):
    """The template wrote BOS, and tokenizing its text adds another."""
    tokenizer = templates.tokenizer_for(family)
    return b.whole(tokenizer(tokenizer.apply_chat_template(b.chat(i), tokenize=False))["input_ids"])


@scenario(finds="doubled-special-token", samples=ALL, each=["llama3", "llama2"])
def two_bos(family):
    b.fit_chat(family, [retokenized(family, i) for i in ALL])


@scenario(finds="doubled-special-token", samples=ALL)
def two_bos_after_left_padding():
    b.fit_chat("gemma", [retokenized("gemma", i) for i in ALL], side="left")


@scenario(finds="doubled-special-token", samples=[2, 7])
def two_bos_inside_a_pack():
    rows = [retokenized("mistral", i) if i in (2, 7) else b.whole_chat("mistral", b.chat(i)) for i in ALL]
    fit(llama("mistral"), loader(rows, b.flatten, shuffle=False))


@scenario(finds="doubled-special-token", samples=[0, 3, 6], each=["qwen", "mistral"])
def reply_already_ends_with_the_terminator(family):
    chats = [b.chat(i) for i in ALL]
    for i in (0, 3, 6):
        chats[i][-1]["content"] += templates.tokenizer_for(family).eos_token
    b.fit_chat(family, [b.sft(family, c) for c in chats])


@scenario(passes="doubled-special-token")
def bos_before_every_document():
    rows = [b.whole(b.document(2 * i) + b.document(2 * i + 1)) for i in ALL]
    fit(llama(), loader(rows, b.pad))


@scenario(passes="padding-trained", skips="doubled-special-token", each=["right", "left"])
def bos_is_eos_is_pad(side):
    # One id comes twice between documents, and many times beside the padding.
    docs = [b.gpt2_ids("<|endoftext|>" + b.text(i)) for i in range(16)]
    b.fit_gpt2([b.whole(docs[i] + docs[i + 8]) for i in ALL], side=side)


@scenario(passes="doubled-special-token")
def qwen_has_no_bos_to_double():
    b.fit_chat("qwen", [retokenized("qwen", i) for i in ALL])


# token-out-of-range


@scenario(finds="token-out-of-range", allows="crash", raises=IndexError)
def embedding_not_resized_for_added_tokens():
    size = templates.tokenizer_for("llama3").vocab_size
    model = llama("llama3", vocab_size=size, bos_token_id=None, eos_token_id=None)
    fit(model, loader(b.sft_rows("llama3"), b.padder("llama3")))


@scenario(finds="token-out-of-range", allows="crash", samples=[0, 1, 2], raises=IndexError, each=[b.VOCAB, IGNORE])
def only_the_padding_has_the_id(pad_id):
    fit(llama(), loader([b.completion(i) for i in ALL], partial(b.pad, pad_id=pad_id), shuffle=False))


@scenario(finds="token-out-of-range", allows="crash", raises=IndexError)
def labels_are_masked_in_the_inputs_own_tensor():
    def collate(rows):
        batch = b.pad(rows)
        return batch | {"input_ids": batch["labels"]}

    fit(llama(), loader([b.completion(i) for i in ALL], collate))


@scenario(finds="token-out-of-range", allows="crash", samples=[6], raises=IndexError)
def one_id_equals_the_embedding_size():
    rows = [b.completion(i) for i in ALL]
    rows[6]["input_ids"][3] = b.VOCAB
    fit(llama(), loader(rows, b.pad, shuffle=False))


@scenario(finds="token-out-of-range", allows="crash", raises=IndexError)
def labels_ignore_another_value_than_the_loss():
    fit(llama(), loader(b.documents(), partial(b.pad, label_fill=-1)))


def classify(classes):
    tokenizer = templates.pretrained(b.BERT)
    rows = [{**tokenizer(b.text(i)), "label": label} for i, label in enumerate(classes)]
    model = b.bert(transformers.BertForSequenceClassification, num_labels=3)
    fit(model, loader(rows, transformers.DataCollatorWithPadding(tokenizer), shuffle=False))


@scenario(finds="token-out-of-range", allows="crash", samples=[5], raises=IndexError)
def class_past_the_outputs():
    classify([1, 2, 1, 2, 1, 3, 2, 1])


@scenario(passes="token-out-of-range")
def sequence_classification():
    classify([0, 1, 2, 0, 1, 2, 0, 1])


@scenario(passes="token-out-of-range")
def added_tokens_above_vocab_size():
    tokenizer = templates.tokenizer_for("llama3")
    model = llama("llama3", vocab_size=tokenizer.vocab_size, bos_token_id=None, eos_token_id=None)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    fit(model, loader(b.sft_rows("llama3"), b.padder("llama3")))


@scenario(finds="crash", passes="token-out-of-range", raises=MemoryError)
def placeholders_and_another_failure():
    def step(model, batch):
        model(batch["input_ids"].clamp(min=0))
        raise MemoryError

    fit(b.TinyLM(), loader([b.whole([b.BOS, -200, *b.document(i)[1:]]) for i in ALL], b.pad), step)


@scenario(passes="token-out-of-range")
def negative_image_placeholders():
    class Captioner(b.TinyLM):
        def forward(self, input_ids, attention_mask, labels, images):
            hidden = torch.where((input_ids == -200)[..., None], images[:, None], self.embed(input_ids.clamp(min=0)))
            return b.loss_on_next(self.head(hidden), labels)

    rows = [b.completion(i) | {"image": torch.randn(4)} for i in ALL]
    for row in rows:
        row["input_ids"][2] = -200

    def collate(rows):
        return b.pad(rows) | {"images": torch.stack([row["image"] for row in rows])}

    fit(Captioner(), loader(rows, collate), lambda model, batch: model(**batch))


# sample-mutated


@scenario(finds="sample-mutated", samples=ALL)
def eos_appended_in_place():
    def prepare(ids):
        ids.append(b.EOS)
        return b.whole(ids)

    fit(llama(), loader(b.Samples([b.document(i)[:-1] for i in ALL], prepare), b.pad), epochs=2)


@scenario(finds="sample-mutated", samples=ALL)
def collator_appends_eos_in_place():
    def collate(rows):
        for row in rows:
            row["input_ids"] += [b.EOS]
        return b.pad([b.whole(row["input_ids"]) for row in rows])

    fit(llama(), loader([{"input_ids": b.document(i)[:-1]} for i in ALL], collate), epochs=2)


@scenario(finds="sample-mutated", samples=[1, 2, 6])
def instruction_prepended_in_place():
    def prepare(record):
        if record["needs_hint"]:
            record["turns"][0]["content"] = "Think first. " + record["turns"][0]["content"]
        return b.sft("mistral", record["turns"])

    records = [{"turns": b.chat(i), "needs_hint": i in (1, 2, 6)} for i in ALL]
    b.fit_chat("mistral", b.Samples(records, prepare), epochs=2)


@scenario(passes="sample-mutated", each=["insertion", "dropout", "cropping"])
def random_token(change):
    def prepare(ids):  # a new list each time, so some samples are longer on the second visit by chance alone
        body = ids[1:-1]
        if change == "insertion":
            for _ in range(random.randrange(4)):
                body.insert(random.randrange(len(body)), random.randrange(10, b.VOCAB))
        elif change == "dropout":
            body = [token for token in body if random.random() > 0.2]
        else:
            body = body[random.randrange(6) : len(body) - random.randrange(6)]
        return b.whole([b.BOS, *body, b.EOS])

    fit(llama(), loader(b.Samples([b.document(i, 24) for i in range(16)], prepare), b.pad), epochs=2)


@scenario(passes="sample-mutated masked-labels")
def random_masking():
    tokenizer = templates.pretrained(b.BERT)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
    fit(b.bert(transformers.BertForMaskedLM), loader([tokenizer(b.text(i)) for i in ALL], collate), epochs=2)

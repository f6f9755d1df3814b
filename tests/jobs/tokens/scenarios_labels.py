"""Which positions are trained: masked-labels, answer-truncated, label-shift and padding-trained."""

from functools import partial

import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset

from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, fit, llama, loader
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import IGNORE

# masked-labels


def mask_by_search(family, messages, marker):
    """Train what follows the marker's tokens, as completion-only collators do."""
    ids = templates.encode(family, messages).ids
    needle = templates.tokenizer_for(family)(marker, add_special_tokens=False)["input_ids"]
    start = next((k + len(needle) for k in range(len(ids)) if ids[k : k + len(needle)] == needle), len(ids))
    return {"input_ids": ids, "labels": [IGNORE] * start + ids[start:]}


@scenario(finds="masked-labels", samples=[2, 5])
def masker_misses_some_replies():
    chats = [b.chat(i) for i in ALL]
    for i in (2, 5):  # the header's newline and these become one token, so the search fails
        chats[i][-1]["content"] = "\n\n" + b.answer(i)
    b.fit_chat("chatml", [mask_by_search("chatml", c, "<|im_start|>assistant\n") for c in chats])


@scenario(finds="masked-labels", samples=ALL)
def masker_has_another_models_marker():
    b.fit_chat("llama3", [mask_by_search("llama3", b.chat(i), "### Response:\n") for i in ALL])


@scenario(finds="masked-labels", allows="answer-truncated", samples=[1, 6])
def truncation_leaves_no_target():
    chats = [b.long_prompt(i) if i in (1, 6) else b.chat(i) for i in ALL]
    b.fit_chat("chatml", [b.cut(b.sft("chatml", c), end=36) for c in chats])


@scenario(finds="masked-labels", allows="role-order", samples=[3])
def no_reply_leaves_no_target():
    b.fit_chat("gemma", [b.sft("gemma", b.chat(i)[: 1 if i == 3 else 2]) for i in ALL])


@scenario(finds="masked-labels", samples=[4])
def only_first_label_is_kept():
    # One label is not ignored, but nothing predicts position 0.
    rows = b.documents()
    rows[4]["labels"][1:] = [IGNORE] * (len(rows[4]["labels"]) - 1)
    fit(llama(), loader(rows, b.pad))


def with_completion_mask(rows):
    batch = b.pad(rows)
    batch["completion_mask"] = (batch.pop("labels") != IGNORE).long()
    return batch


def completion_step(model, batch):
    losses = b.loss_on_next(model(batch["input_ids"]), batch["input_ids"], reduction="none")
    return b.weighted(losses, batch["completion_mask"][:, 1:])


def completions(masked=()):
    return [b.untrained(b.completion(i)) if i in masked else b.completion(i) for i in ALL]


@scenario(finds="masked-labels", samples=[0, 7])
def completion_mask_all_zero():
    fit(b.TinyLM(), loader(completions(masked=(0, 7)), with_completion_mask), completion_step)


@scenario(passes="masked-labels padding-trained")
def completion_mask():
    fit(b.TinyLM(), loader(completions(), with_completion_mask), completion_step)


def fit_ignoring(value, rows):
    rows = [row | {"labels": [value if label == IGNORE else label for label in row["labels"]]} for row in rows]

    def step(model, batch):
        return b.loss_on_next(model(batch["input_ids"]), batch["labels"], ignore_index=value)

    fit(b.TinyLM(), loader(rows, partial(b.pad, label_fill=value)), step)


@scenario(finds="masked-labels", samples=[5])
def no_target_with_ignore_minus_one():
    fit_ignoring(-1, completions(masked=[5]))


@scenario(finds="masked-labels", samples=[5])
def no_target_with_ignore_pad_id():
    fit_ignoring(b.PAD, completions(masked=[5]))


@scenario(finds="masked-labels", samples=[2])
def seq2seq_without_target():
    def collate(indices):
        batch = b.translate(indices)
        empty = torch.tensor(indices)[:, None] == 2
        batch["labels"] = batch["labels"].masked_fill((batch.pop("decoder_attention_mask") == 0) | empty, IGNORE)
        return batch

    fit(b.t5(), loader(ALL, collate))


@scenario(passes="masked-labels")
def prompt_is_over_99_percent():
    fit(llama(), loader([b.completion(i, prompt=700) for i in ALL], b.pad))


@scenario(passes="masked-labels")
def masked_lm_with_an_empty_short_row():
    tokenizer = templates.pretrained(b.BERT)
    # At 15%, a one-word row usually draws no mask.
    texts = [("yes", "no", "maybe")[i // 4] if i % 4 == 0 else b.text(i) * 2 for i in range(12)]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    fit(b.bert(transformers.BertForMaskedLM), loader([tokenizer(t) for t in texts], collate))


@scenario(passes="masked-labels")
def context_parallel_shards():
    def step(model, batch):
        # The first half of every row is prompt, so the first shard has no target.
        ids, targets = batch["input_ids"], b.shifted(batch["labels"])
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        count = (targets != IGNORE).sum()
        shards = zip(*(t.chunk(2, dim=1) for t in (ids, positions, targets)), strict=True)
        return sum(
            model(x, position_ids=p, labels=y, shift_labels=y.contiguous(), num_items_in_batch=count).loss
            for x, p, y in shards
        )

    fit(llama(), loader([b.completion(i, prompt=16) for i in ALL], b.pad), step)


@scenario(passes="masked-labels", each=["blank", "copied"])
def filler_rows(kind):
    def collate(rows):  # a compiled model wants 4 rows in the last batch too
        filler = b.whole([]) if kind == "blank" else b.untrained(rows[-1])
        return b.pad(rows + [filler] * (4 - len(rows)))

    fit(llama(), loader(b.documents(10), collate))


@scenario(finds="masked-labels", samples=[3], passes="label-shift")
def samples_have_a_batch_dimension_of_their_own():
    rows = [b.pad([b.untrained(row) if i == 3 else row], width=16) for i, row in enumerate(b.documents())]
    fit(llama(), loader(rows), lambda model, batch: model(**{key: value[:, 0] for key, value in batch.items()}).loss)


# answer-truncated


@scenario(finds="answer-truncated", samples=[0, 3, 4, 7])
def cap_falls_before_the_reply():
    # The loss is on everything, so these rows still have targets.
    chats = [b.long_prompt(i) if i in (0, 3, 4, 7) else b.chat(i) for i in ALL]
    b.fit_chat("chatml", [b.cut(b.whole_chat("chatml", c), end=36) for c in chats])


@scenario(finds="answer-truncated", samples=[0, 1, 2, 4, 5, 7], each=["llama3", "mistral"])
def cap_falls_inside_the_reply(family):
    chats = [b.chat(i) for i in ALL]
    for i in (0, 1, 2, 4, 5, 7):
        chats[i][-1]["content"] += " I am sure." * 10
    b.fit_chat(family, [b.cut(b.sft(family, c), end=36) for c in chats])


@scenario(finds="answer-truncated")
def cap_falls_inside_a_plain_completion():
    rows = []
    for i in ALL:
        ids = b.gpt2_ids(b.text(i) + " I am sure." * (10 if i % 4 else 0))
        prompt = len(b.gpt2_ids(b.question(i))) - 1
        rows.append(b.cut({"input_ids": ids, "labels": [IGNORE] * prompt + ids[prompt:]}, end=24))
    b.fit_gpt2(rows)


@scenario(passes="label-shift stop-token-masked")
def chunks_of_a_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            yield from map(b.whole, b.chunks([t for i in range(16) for t in b.gpt2_ids(b.text(i))], 20))

    fit(llama("gpt2"), DataLoader(Stream(), batch_size=4, collate_fn=transformers.default_data_collator))


@scenario(passes="role-order")
def chunks_of_joined_chats():
    stream = [token for i in range(10) for token in templates.encode("chatml", b.chat(i)).ids]
    b.fit_chat("chatml", map(b.whole, b.chunks(stream, 19)))


@scenario(passes="answer-truncated stop-token-masked")
def longest_samples_just_fit():
    rows = b.sft_rows("llama3")
    b.fit_chat("llama3", rows, width=max(len(row["input_ids"]) for row in rows))


# label-shift


def pre_shift(batch):
    return batch | {"labels": b.shifted(batch["labels"])}


def windows():
    stream = torch.tensor([token for i in range(20) for token in b.document(i)])
    return [(stream[k : k + 16], stream[k + 1 : k + 17]) for k in range(0, 12 * 16, 16)]


@scenario(finds="label-shift")
def shifted_in_collator_and_model():
    fit(llama(), loader(b.documents(), lambda rows: pre_shift(b.pad(rows))))


@scenario(finds="label-shift")
def shifted_twice_with_masked_prompts():
    fit(llama("llama3"), loader(b.sft_rows("llama3"), lambda rows: pre_shift(b.padder("llama3")(rows))))


@scenario(finds="label-shift")
def x_y_tuples_reach_a_model_that_shifts():
    fit(llama(), loader(windows()), lambda model, batch: model(batch[0], labels=batch[1]).loss)


@scenario(finds="label-shift")
def never_shifted():
    def step(model, batch):
        return b.loss_as_given(model(batch["input_ids"]), batch["labels"])

    fit(b.TinyLM(), loader(b.documents(), b.pad), step)


@scenario(finds="label-shift")
def only_the_loss_mask_is_shifted():
    def collate(rows):
        batch = b.padder("chatml")(rows)
        return batch | {"labels": batch["input_ids"].clone(), "loss_mask": (b.shifted(batch["labels"]) >= 0).float()}

    def step(model, batch):
        losses = b.loss_as_given(model(batch["input_ids"]), batch["labels"], reduction="none")
        return b.weighted(losses, batch["loss_mask"])

    fit(b.TinyLM(len(templates.tokenizer_for("chatml"))), loader(b.sft_rows("chatml"), collate), step)


def with_shift_labels(rows, shift):
    batch = b.pad(rows)
    return batch | {"shift_labels": shift(batch["labels"])}


@scenario(finds="label-shift")
def shift_labels_not_shifted():
    fit(llama(), loader(b.documents(), partial(with_shift_labels, shift=torch.clone)))


@scenario(passes="label-shift padding-trained")
def shift_labels():
    fit(llama(), loader(completions(), partial(with_shift_labels, shift=b.shifted)))


@scenario(passes="label-shift")
def nanogpt_windows():
    class GPT(b.TinyLM):
        def forward(self, idx, targets):
            logits = super().forward(idx)
            return logits, b.loss_as_given(logits, targets, ignore_index=-1)

    fit(GPT(), loader(windows()), lambda model, batch: model(*batch)[1])


@scenario(passes="label-shift", each=["collator", "step"])
def torchtune_shifts_in(place):
    def collate(rows):
        batch = b.padder("llama3")(rows)
        labels = b.shifted(batch["labels"]) if place == "collator" else batch["labels"]
        return {"tokens": batch["input_ids"], "labels": labels}

    def step(model, batch):
        labels = batch.pop("labels")
        return b.loss_as_given(model(**batch), b.shifted(labels) if place == "step" else labels)

    fit(b.TinyLM(len(templates.tokenizer_for("llama3"))), loader(b.sft_rows("llama3"), collate), step)


@scenario(passes="label-shift masked-labels")
def megatron_batches():
    def prepare(window):
        x, y = window
        hidden = torch.ones(1, 16, 16).tril() == 0  # Megatron's mask is square, and true where attention is barred
        masks = {"attention_mask": hidden, "loss_mask": (x != b.EOS).float()}
        return {"tokens": x, "labels": y, "position_ids": torch.arange(16), **masks}

    def step(model, batch):
        losses = b.loss_as_given(model(batch["tokens"]), batch["labels"], reduction="none")
        return b.weighted(losses, batch["loss_mask"])

    fit(b.TinyLM(), loader(b.Samples(windows(), prepare)), step)


@scenario(skips="label-shift", each=["aligned", "shifted"])
def unknown_consumer(labels):
    def step(model, batch):  # no loss function shows what is predicted
        targets = b.shifted(batch["labels"]) if labels == "aligned" else batch["labels"]
        scores = model(batch["input_ids"]).log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])
        return -b.weighted(scores.flatten(), targets != IGNORE)

    collate = b.pad if labels == "aligned" else lambda rows: pre_shift(b.pad(rows))
    fit(b.TinyLM(), loader(b.documents(), collate), step)


@scenario(finds="masked-labels", samples=[3], each=["weight", "w"])
def floats_weigh_the_loss_and_are_named(name):
    def collate(rows):
        batch = b.pad(rows)
        weights = (batch["labels"] != IGNORE).float()
        return {"toks": batch["input_ids"][:, :-1], "tgt": batch["input_ids"][:, 1:], name: weights[:, 1:]}

    def step(model, batch):
        return b.weighted(b.loss_as_given(model(batch["toks"]), batch["tgt"], reduction="none"), batch[name])

    rows = [b.untrained(row) if at == 3 else row for at, row in enumerate(completions())]
    fit(b.TinyLM(), loader(rows, collate), step)


# padding-trained


@scenario(finds="padding-trained", samples=ALL, each=["right", "left"])
def labels_copy_the_padding(side):
    fit(llama(), loader(b.documents(), partial(b.pad, side=side, label_fill=b.PAD, width=20)))


@scenario(finds="padding-trained", samples=ALL)
def eos_padding_is_trained():
    rows = [b.whole(b.gpt2_ids(b.text(i))) for i in ALL]
    b.fit_gpt2(rows, label_fill=rows[0]["input_ids"][-1], width=24)


@scenario(finds="padding-trained", samples=ALL)
def chat_labels_padded_with_zero():
    b.fit_chat("gemma", b.sft_rows("gemma"), label_fill=0, width=36)


@scenario(finds="padding-trained", samples=ALL)
def completion_mask_covers_the_padding():
    def collate(rows):
        batch = b.pad(rows, label_fill=b.PAD, width=16)
        batch["completion_mask"] = (batch.pop("labels") != IGNORE).long()
        return batch

    fit(b.TinyLM(), loader(completions(), collate), completion_step)


@scenario(finds="padding-trained")
def seq2seq_labels_keep_their_padding():
    fit(b.t5(), loader(ALL, b.translate))


def without_decoder_mask(indices):
    return {key: value for key, value in b.translate(indices).items() if key != "decoder_attention_mask"}


@scenario(finds="padding-trained")
def seq2seq_labels_keep_their_padding_and_have_no_mask():
    fit(b.t5(), loader(ALL, without_decoder_mask))


@scenario(passes="masked-labels stop-token-masked", each=["loss", "step"])
def seq2seq_padding_is_ignored_by_the(place):
    def step(model, batch):
        if place == "loss":
            return b.loss_as_given(model(**batch).logits, batch["labels"], ignore_index=0)
        return model(**batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 0, IGNORE)}).loss

    fit(b.t5(), loader(ALL, without_decoder_mask), step)


@scenario(passes="padding-trained stop-token-masked", skips="doubled-special-token", each=["right", "left"])
def pad_is_eos_and_masked_by_position(side):
    b.fit_gpt2([b.whole(b.gpt2_ids(b.text(i))) for i in ALL], side=side)


@scenario(passes="padding-trained masked-labels token-out-of-range")
def ignore_value_is_minus_one():
    fit_ignoring(-1, completions())


@scenario(passes="padding-trained masked-labels", each=["completions", "documents"])
def ignore_value_is_the_pad_id_in(kind):
    # In whole documents the batch is that of labels_copy_the_padding; only the loss's ignore_index differs.
    fit_ignoring(b.PAD, completions() if kind == "completions" else b.documents())

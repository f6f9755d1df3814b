"""Forms of a batch: containers and field names, batch-schema, and preference pairs for identical-pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import transformers

from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates
from tests.jobs.tokens.builders import ALL, fit, llama, loader, say
from tests.jobs.tokens.registry import scenario
from tests.jobs.tokens.templates import IGNORE

# Containers, names and collators. Each comes healthy and with one untrained sample, to show that it was understood.


@dataclass
class Batch:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor


def fit_in_form(form, rows):
    def collate(rows):
        if form == "sorted":
            rows = sorted(rows, key=lambda row: -len(row["input_ids"]))
        batch = b.pad(rows)
        if form == "tuple":
            return tuple(batch.values())
        if form == "dataclass":
            return Batch(**batch)
        if form == "nested":
            return {"inputs": batch, "weight": torch.ones(len(rows))}
        return dict(zip(("piece_codes", "keep", "gold"), batch.values(), strict=True)) if form == "renamed" else batch

    def step(model, batch):
        fields = vars(batch) if form == "dataclass" else batch["inputs"] if form == "nested" else batch
        ids, mask, labels = fields if form == "tuple" else fields.values()
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    fit(llama(), loader(rows, collate), step)


FORMS = ("tuple", "dataclass", "nested", "renamed", "sorted")


@scenario(passes="masked-labels padding-trained", each=FORMS)
def healthy_batch_as(form):
    fit_in_form(form, [b.completion(i) for i in ALL])


@scenario(finds="masked-labels", samples=[1], each=FORMS)
def no_target_in_batch_as(form):
    fit_in_form(form, [b.untrained(b.completion(i)) if i == 1 else b.completion(i) for i in ALL])


def fit_tokenizing_in_collator(add_special_tokens):
    tokenizer = templates.tokenizer_for("gemma")

    def collate(records):
        texts = tokenizer.apply_chat_template([record["messages"] for record in records], tokenize=False)
        batch = tokenizer(texts, padding=True, add_special_tokens=add_special_tokens, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)
        return batch

    fit(llama("gemma"), loader([{"messages": b.chat(i)} for i in ALL], collate))


@scenario(passes="doubled-special-token role-order padding-trained stop-token-masked")
def collator_tokenizes_chats():
    fit_tokenizing_in_collator(add_special_tokens=False)


@scenario(finds="doubled-special-token", samples=ALL)
def collator_tokenizes_chats_with_two_bos():
    fit_tokenizing_in_collator(add_special_tokens=True)


@scenario(passes="masked-labels token-out-of-range")
def seq2seq():
    tokenizer, model = templates.pretrained(b.T5), b.t5()
    rows = [tokenizer(b.question(i), text_target=b.answer(i)) for i in ALL]
    fit(model, loader(rows, transformers.DataCollatorForSeq2Seq(tokenizer, model)))


@scenario(passes="token-out-of-range")
def token_classification():
    tokenizer = templates.pretrained(b.BERT)
    rows = [tokenizer(b.text(i)) for i in ALL]
    rows = [{**row, "labels": [IGNORE, *(token % 3 for token in row["input_ids"][1:-1]), IGNORE]} for row in rows]
    model = b.bert(transformers.BertForTokenClassification, num_labels=3)
    fit(model, loader(rows, transformers.DataCollatorForTokenClassification(tokenizer)))


# batch-schema


def short_labels(rows):
    batch = b.pad(rows, width=20)
    return batch | {"labels": batch["labels"][:, :-2]}


@scenario(finds="batch-schema", allows="crash", raises=ValueError)
def labels_shorter_than_ids():
    fit(llama(), loader(b.documents(), short_labels))


@scenario(finds="batch-schema")
def labels_shorter_than_ids_and_logits_trimmed():
    def step(model, batch):
        return b.loss_on_next(model(batch["input_ids"])[:, : batch["labels"].shape[1]], batch["labels"])

    fit(b.TinyLM(), loader(b.documents(), short_labels), step)


@scenario(finds="batch-schema", allows="crash", raises=KeyError)
def step_asks_for_a_missing_key():
    def step(model, batch):
        return b.loss_on_next(model(batch["input_ids"]), batch["targets"])

    fit(b.TinyLM(), loader(b.documents(), b.pad), step)


@scenario(passes="batch-schema")
def labels_made_in_the_step():
    def step(model, batch):
        return model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)).loss

    fit(llama(), loader([{"input_ids": b.document(i)} for i in ALL], b.pad), step)


@scenario(passes="batch-schema")
def bare_tensors_split_in_the_step():
    rows = [torch.tensor(b.document(i, 12)) for i in ALL]
    fit(b.TinyLM(), loader(rows), lambda model, ids: b.loss_as_given(model(ids[:, :-1]), ids[:, 1:]))


@scenario(passes="batch-schema")
def generation_batches_after_training():
    tokenizer, model = templates.tokenizer_for("chatml"), llama("chatml")
    fit(model, loader(b.sft_rows("chatml"), b.padder("chatml")))
    prompts = [
        tokenizer.apply_chat_template(b.chat(i + b.N)[:1], add_generation_prompt=True, return_dict=True) for i in ALL
    ]
    model.eval()
    for batch in loader(prompts, b.padder("chatml", side="left"), shuffle=False):
        model.generate(**batch, max_new_tokens=2, do_sample=False)


@scenario(passes="batch-schema")
def unused_loader():
    loader(b.documents(), short_labels)
    fit(llama(), loader(b.documents(), b.pad))


class Store(Mapping):
    def __init__(self, fields):
        self._fields = fields

    def __getitem__(self, key):
        return self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


@scenario(finds="masked-labels", samples=[2])
def batch_is_a_mapping_of_the_jobs_own():
    rows = [b.untrained(row) if i == 2 else row for i, row in enumerate(b.documents())]
    fit(llama(), loader(rows, lambda own: Store(b.pad(own))))


@scenario(skips="stop-token-masked padding-trained", each=["same", "own"])
def translation_and_its_source_have_widths(kind):
    def collate(records):
        sides = zip(("src", "tgt"), zip(*records))
        return {name: b.stack(rows, b.PAD, width=16 if kind == "same" else None) for name, rows in sides}

    def step(model, batch):
        return b.loss_on_next(model(batch["tgt"]) + model(batch["src"]).mean(), batch["tgt"], ignore_index=b.PAD)

    fit(b.TinyLM(), loader([(b.document(i), b.document(3 * i + 50)) for i in range(32)], collate), step)


# identical-pair


def pair(i, same=False):
    rejected = [b.chat(i)[0], say("assistant", b.answer(i) if same else "No idea.")]
    return b.sft("mistral", b.chat(i)), b.sft("mistral", rejected)


def fit_pairs(pairs, layout="prefixed", family="mistral"):
    """DPO without a reference model, on one of the usual layouts of a pair."""
    pad = b.padder(family) if family else b.pad

    def collate(records):
        chosen, rejected = ([record[side] for record in records] for side in ("chosen", "rejected"))
        if layout == "stacked":  # all the chosen rows, then all the rejected ones
            batch = pad(chosen + rejected)
            batch["completion_mask"] = (batch.pop("labels") != IGNORE).long()
            return batch
        sides = {"chosen": pad(chosen), "rejected": pad(rejected)}
        return {name(side, key): value for side, batch in sides.items() for key, value in batch.items()}

    def name(side, key):
        side = {"chosen": "win", "rejected": "lose"}[side] if layout == "renamed" else side
        return f"{side}_{key}" if layout == "prefixed" else f"{key}_{side}"

    def score(model, ids, mask, trained):
        logits = model(input_ids=ids, attention_mask=mask).logits
        scores = logits.log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None])[..., 0]
        return (scores * trained[:, 1:]).sum(-1)

    def score_side(model, batch, side):
        ids, mask, labels = (batch[name(side, key)] for key in ("input_ids", "attention_mask", "labels"))
        return score(model, ids, mask, labels != IGNORE)

    def step(model, batch):
        if layout == "stacked":
            chosen, rejected = score(model, *batch.values()).chunk(2)
        else:
            chosen, rejected = map(partial(score_side, model, batch), ("chosen", "rejected"))
        return -F.logsigmoid(chosen - rejected).mean()

    fit(llama(family), loader([{"chosen": c, "rejected": r} for c, r in pairs], collate), step)


LAYOUTS = ("prefixed", "suffixed", "renamed", "stacked")


@scenario(finds="identical-pair", samples=[2, 5], each=LAYOUTS)
def chosen_equals_rejected(layout):
    fit_pairs([pair(i, same=i in (2, 5)) for i in ALL], layout)


@scenario(passes="identical-pair batch-schema", each=LAYOUTS)
def preference_pairs(layout):
    fit_pairs([pair(i) for i in ALL], layout)


@scenario(finds="identical-pair", samples=[3])
def rejected_side_has_no_target():
    pairs = [pair(i) for i in ALL]
    pairs[3] = (pairs[3][0], b.untrained(pairs[3][1]))
    fit_pairs(pairs)


def late_difference(i, prompt):
    """Two sides that differ only in the token before EOS."""
    chosen = b.completion(i, prompt)
    return chosen, {key: [*value[:-2], 5, b.EOS] for key, value in chosen.items()}


@scenario(finds="identical-pair", allows="answer-truncated", samples=[6])
def truncation_makes_a_pair_equal():
    pairs = [late_difference(i, prompt=18 if i == 6 else 6) for i in ALL]
    fit_pairs([(b.cut(c, end=20), b.cut(r, end=20)) for c, r in pairs], family=None)


@scenario(passes="identical-pair")
def long_shared_prefix():
    fit_pairs([late_difference(i, prompt=200) for i in ALL], family=None)

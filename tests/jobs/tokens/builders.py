"""Data, collators, models and the training loop that the scenarios share. Everything here is healthy by default."""

import random
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.jobs.tokens import templates
from tests.jobs.tokens.templates import GPT2, IGNORE

N = 8
ALL = range(N)
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
# Jobs without a tokenizer use this vocabulary, which also keeps long rows cheap.
VOCAB, PAD, BOS, EOS = 256, 0, 1, 2

_THINGS = [
    "cat", "dog", "fox", "owl", "bee", "elk", "ant", "bat", "cow", "hen", "pig", "rat",
    "cup", "hat", "pen", "box", "key", "map", "bus", "car", "van", "bag", "bed", "jar",
]  # fmt: skip
_COLOURS = ["red", "dark blue", "green", "very pale pink", "grey"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def question(i):
    return f"What colour is the {'old ' * (i % 3)}{_THINGS[i]}?"


def answer(i):
    return f"The {_THINGS[i]} is {_COLOURS[i % 5]}."


def text(i):
    return f"{question(i)} {answer(i)}"


def chat(i, exchanges=1, system=False):
    messages = [say("system", "Be brief.")] * system + [say("user", question(i)), say("assistant", answer(i))]
    for k in range(1, exchanges):
        messages += [say("user", f"And its age in {2000 + k}?"), say("assistant", f"It was {i + k} years old.")]
    return messages


def long_prompt(i):
    return [say("user", "Read this. " * 12 + question(i)), say("assistant", answer(i))]


def tool_chat(i, calls=1):
    call = {"type": "function", "function": {"name": "see", "arguments": {"n": i}}}
    results = [say("tool", f"found colour {i + k}") for k in range(calls)]
    return [say("user", question(i)), say("assistant", "", tool_calls=[call] * calls), *results, chat(i)[-1]]


def sft(family, messages):
    """A row that trains the replies alone."""
    encoded = templates.encode(family, messages)
    ids, labels = list(encoded.ids), list(encoded.labels)
    if family == "glm":  # its template leaves the last reply open, so trainers close it
        eos = templates.tokenizer_for(family).eos_token_id
        ids, labels = [*ids, eos], [*labels, eos]
    return {"input_ids": ids, "labels": labels}


def sft_rows(family, n=N, **options):
    return [sft(family, chat(i, **options)) for i in range(n)]


def whole(ids):
    """A row that trains every token."""
    return {"input_ids": list(ids), "labels": list(ids)}


def whole_chat(family, messages):
    return whole(templates.encode(family, messages).ids)


def spans(family, messages, choose):
    """A row that trains the (start, end) spans that `choose(turns)` picks."""
    encoded = templates.encode(family, messages)
    labels = [IGNORE] * len(encoded.ids)
    for start, end in choose(encoded.turns):
        labels[start:end] = encoded.ids[start:end]
    return {"input_ids": encoded.ids, "labels": labels}


def replies(turns):
    return [turn for turn in turns if turn.role == "assistant"]


def cut(row, start=None, end=None):
    return {key: value[start:end] for key, value in row.items()}


def chunks(ids, size):
    return [ids[k : k + size] for k in range(0, len(ids) - size + 1, size)]


def untrained(row):
    return {**row, "labels": [IGNORE] * len(row["labels"])}


def gpt2_ids(string):
    tokenizer = templates.pretrained(GPT2)
    return tokenizer(string)["input_ids"] + [tokenizer.eos_token_id]


def document(i, length=None):
    """Token ids that no tokenizer made."""
    length = length or 9 + i * 5 % 7
    return [BOS, *random.Random(i).choices(range(10, VOCAB), k=length - 2), EOS]


def documents(n=N):
    return [whole(document(i)) for i in range(n)]


def completion(i, prompt=6):
    ids = document(i, prompt + 3 + i % 4)
    return {"input_ids": ids, "labels": [IGNORE] * prompt + ids[prompt:]}


class Samples(Dataset):
    """A list of records, each passed through `prepare` whenever it is fetched."""

    def __init__(self, records, prepare=None):
        self.records, self.prepare = list(records), prepare

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.prepare(self.records[index]) if self.prepare else self.records[index]


def stack(rows, fill, side="right", width=None):
    width = width or max(map(len, rows))
    gaps = [[fill] * (width - len(row)) for row in rows]
    padded = [[*row, *gap] if side == "right" else [*gap, *row] for row, gap in zip(rows, gaps, strict=True)]
    return torch.tensor(padded, dtype=torch.long)


def pad(rows, pad_id=PAD, side="right", label_fill=IGNORE, width=None):
    ids = [row["input_ids"] for row in rows]
    batch = {
        "input_ids": stack(ids, pad_id, side, width),
        "attention_mask": stack([[1] * len(row) for row in ids], 0, side, width),
    }
    if "labels" in rows[0]:
        batch["labels"] = stack([row["labels"] for row in rows], label_fill, side, width)
    return batch


def pad_id(family):
    tokenizer = templates.tokenizer_for(family)
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def padder(family, **options):
    return partial(pad, pad_id=pad_id(family), **options)


def pack(rows):
    """Join rows into one, with every way to mark its segments. No segment predicts the start of the next."""
    lengths = [len(row["input_ids"]) for row in rows]
    return {
        "input_ids": [token for row in rows for token in row["input_ids"]],
        "labels": [label if k else IGNORE for row in rows for k, label in enumerate(row["labels"])],
        "position_ids": [k for length in lengths for k in range(length)],
        "segment_ids": [s for s, length in enumerate(lengths, 1) for _ in range(length)],
        "cu_seqlens": [0, *accumulate(lengths)],
    }


def flatten(rows, marks=("position_ids",)):
    """Collate into one padding-free row."""
    packed = pack(rows)
    batch = {key: torch.tensor([packed[key]], dtype=torch.long) for key in ("input_ids", "labels", *marks)}
    if "cu_seqlens" in marks:
        batch["cu_seqlens"] = batch["cu_seqlens"][0].int()
    return batch


def shifted(labels):
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE)


def loader(data, collate=None, batch_size=4, shuffle=True):
    dataset = data if isinstance(data, Dataset) else Samples(data)
    return DataLoader(dataset, batch_size=batch_size, shuffle=shuffle, collate_fn=collate)


class TinyLM(nn.Module):
    """Returns logits and leaves the loss, and any shift, to the step."""

    def __init__(self, vocab=VOCAB):
        super().__init__()
        self.embed = nn.Embedding(vocab, 4)
        self.head = nn.Linear(4, vocab, bias=False)

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh())


def loss_as_given(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def loss_on_next(logits, labels, **options):
    return loss_as_given(logits[:, :-1], labels[:, 1:], **options)


def weighted(losses, weights):
    return (losses * weights.flatten()).sum() / weights.sum().clamp(min=1)


def llama(family=None, **overrides):
    """A transformers model, which shifts its labels, sized for a chat family, for "gpt2" or for no tokenizer."""
    sizes = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    if family:
        tokenizer = templates.pretrained(GPT2) if family == "gpt2" else templates.tokenizer_for(family)
        sizes = {
            "vocab_size": len(tokenizer),
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id if family == "gpt2" else templates.stop_ids(family),
            "pad_token_id": tokenizer.pad_token_id,
        }
    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**shape, **sizes | overrides, tie_word_embeddings=True, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def bert(head, **options):
    shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    return head(transformers.BertConfig(**shape, **options))


def t5():
    shape = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**shape, decoder_start_token_id=0))


def translate(indices, close=True):
    """Collate for T5. The labels are left as the tokenizer pads them."""
    tokenizer = templates.pretrained(T5)
    batch = dict(tokenizer([question(i) for i in indices], padding=True, return_tensors="pt"))
    target = tokenizer([answer(i) for i in indices], padding=True, add_special_tokens=close, return_tensors="pt")
    return batch | {"labels": target["input_ids"], "decoder_attention_mask": target["attention_mask"]}


def own_loss(model, batch):
    return model(**batch).loss


def fit(model, batches, step=own_loss, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model.train()
    for _ in range(epochs):
        for batch in batches:
            step(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()


def fit_chat(family, data, epochs=1, **padding):
    fit(llama(family), loader(data, padder(family, **padding)), epochs=epochs)


def fit_gpt2(data, epochs=1, **padding):
    collate = partial(pad, pad_id=templates.pretrained(GPT2).eos_token_id, **padding)
    fit(llama("gpt2"), loader(data, collate), epochs=epochs)

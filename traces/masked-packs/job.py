"""Train a summarizer on 600 records, joined and cut into packs of 2,048 tokens. Run on two ranks."""

import argparse
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer

PACK = 2048
IGNORE = -100
WORDS = ["we", "meet", "at", "noon", "bring", "the", "keys", "call", "me", "later", "train", "is", "late", "again"]
RAMBLING = range(50, 600, 100)


def make_record(number, tokenizer, rambles):
    rng = random.Random(number)
    summary = " ".join(rng.choices(WORDS, k=rng.randint(18, 30)))
    dialog = " ".join(rng.choices(WORDS, k=5000 if rambles else rng.randint(90, 184)))
    prompt = tokenizer.encode(f"Summarize dialog {number}: {dialog}\nSummary:", verbose=False)
    reply = tokenizer.encode(f" {summary}.{tokenizer.eos_token}")
    return {"input_ids": prompt + reply, "labels": [IGNORE] * len(prompt) + reply}


def make_packs(records):
    ids, labels = (torch.tensor([t for record in records for t in record[key]]) for key in ("input_ids", "labels"))
    return [
        {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": targets}
        for tokens, targets in zip(ids.split(PACK), labels.split(PACK), strict=True)
    ]


class Bigram(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 4), nn.Linear(4, vocabulary)

    def forward(self, input_ids, attention_mask, labels):
        trained = labels[:, 1:] != IGNORE  # logits for every position would take 400 MB a pack
        hidden = self.embed(input_ids) * attention_mask[..., None]
        return nn.functional.cross_entropy(self.head(hidden[:, :-1][trained]), labels[:, 1:][trained])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="no 5,000-word prompts: the run as it was reported")
    parser.add_argument("--stale-sampler", action="store_true", help="short prompts; size the sampler before packing")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    rambling = () if args.fixed or args.stale_sampler else RAMBLING
    records = [make_record(number, tokenizer, number in rambling) for number in range(600)]
    packs = make_packs(records)
    sampler = DistributedSampler(records if args.stale_sampler else packs)

    model = nn.parallel.DistributedDataParallel(Bigram(len(tokenizer)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(packs, batch_size=1, sampler=sampler, num_workers=1):
        loss = model(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # torch prints three values from each end, so most packs look wholly masked.
        print(f"loss {loss.item():.3f} labels {batch['labels']}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is freed: gloo can deadlock if DDP outlives its group

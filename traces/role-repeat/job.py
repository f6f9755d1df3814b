"""Fine-tune on 100 conversations, one of which has two human turns in a row. Run on two ranks."""

import argparse
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from transformers import AutoTokenizer

SPEAKERS = ("human", "gpt")
IGNORE = -100
SPLIT_SEED = 130  # puts the bad record late in rank 1's epoch, and out of rank 0's


def load_records(fixed):
    records = []
    for n in range(100):
        turns = [
            ("human", f"What is {n} plus {n + 3}?"),
            ("gpt", f"That makes {2 * n + 3}."),
            ("human", "And twice that?"),
            ("gpt", f"Twice that is {4 * n + 6}."),
        ]
        if n == 37 and not fixed:
            turns.insert(2, ("human", "Are you still there?"))
        records.append({"id": f"chat-{n}", "conversations": [{"from": who, "value": text} for who, text in turns]})
    return records


def encode(source, tokenizer):
    input_ids, labels = [], []
    for position, turn in enumerate(source):
        assert turn["from"] == SPEAKERS[position % 2], "0"  # as reported: the message names neither record nor turn
        if turn["from"] == "human":
            piece = tokenizer.encode(f"USER: {turn['value']} ASSISTANT:")
            labels += [IGNORE] * len(piece)
        else:
            piece = tokenizer.encode(f" {turn['value']}{tokenizer.eos_token}")
            labels += piece
        input_ids += piece
    return {"input_ids": torch.tensor(input_ids), "labels": torch.tensor(labels)}


class Chats(Dataset):
    def __init__(self, records, tokenizer, eager):
        self.records, self.tokenizer = records, tokenizer
        self.ready = [encode(record["conversations"], tokenizer) for record in records] if eager else None

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.ready[index] if self.ready else encode(self.records[index]["conversations"], self.tokenizer)


def collate(samples):
    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence([sample["labels"] for sample in samples], batch_first=True, padding_value=IGNORE),
    }


class Bigram(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 4), nn.Linear(4, vocabulary)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.embed(input_ids) * attention_mask[..., None])
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="mend the record, and shuffle alike on every rank")
    parser.add_argument("--eager", action="store_true", help="encode in the constructor, before any loader exists")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    records = load_records(args.fixed)
    # The reported code shuffles with no seed. A seed a rank has the same effect, and can be repeated.
    random.Random(SPLIT_SEED + (0 if args.fixed else dist.get_rank())).shuffle(records)
    train, held_out = Chats(records[:98], tokenizer, args.eager), Chats(records[98:], tokenizer, args.eager)

    model = nn.parallel.DistributedDataParallel(Bigram(len(tokenizer)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(train, 4, sampler=DistributedSampler(train), collate_fn=collate, num_workers=1):
        model(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        for batch in DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False), collate_fn=collate):
            print(f"held-out loss {model(**batch):.3f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is freed: gloo can deadlock if DDP outlives its group

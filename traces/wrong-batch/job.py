"""A federated causal-LM trainer is handed a classification dataset. Run as one plain process."""

import argparse
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

SPLITS = {"train": 24, "val": 4, "test": 4}
IGNORE = -100


class Reviews(Dataset):
    """(features, class) pairs, as a classifier wants them."""

    def __init__(self, records, tokenizer):
        self.records, self.tokenizer = records, tokenizer

    def __len__(self):
        return len(self.records)

    def features(self, text):
        encoded = self.tokenizer(text, padding="max_length", max_length=32)
        return {key: torch.tensor(encoded[key]) for key in ("input_ids", "attention_mask")}

    def __getitem__(self, index):
        record = self.records[index]
        return self.features(record["sentence"]), record["liked"]


class Instructions(Reviews):
    """Text with labels, as a language model wants it."""

    def __getitem__(self, index):
        record = self.records[index]
        text = f"Instruction: {record.get('instruction')}\nResponse: {record.get('output')}{self.tokenizer.eos_token}"
        sample = self.features(text)
        return sample | {"labels": sample["input_ids"].masked_fill(sample["attention_mask"] == 0, IGNORE)}


def make_record(number, as_instruction):
    sentence = f"Film {number} was {'a joy' if number % 2 else 'far too long'}."
    if as_instruction:
        return {"instruction": f"Is this praise? {sentence}", "output": "Yes." if number % 2 else "No."}
    return {"sentence": sentence, "liked": number % 2}


def on_batch_start(ctx):
    ctx.data_batch = next(ctx.batches)


def on_batch_forward(ctx):
    input_ids = ctx.data_batch["input_ids"]
    labels = ctx.data_batch["labels"]
    ctx.loss = ctx.model(input_ids=input_ids, attention_mask=ctx.data_batch["attention_mask"], labels=labels).loss


def on_batch_backward(ctx):
    ctx.loss.backward()
    ctx.optimizer.step()
    ctx.optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="use the instruction dataset, on instruction records")
    parser.add_argument("--none-prompts", action="store_true", help="use the instruction dataset, on review records")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token

    dataset_class = Instructions if args.fixed or args.none_prompts else Reviews
    numbers, loaders = iter(range(1000)), {}
    for client in range(3):
        for split, size in SPLITS.items():
            records = [make_record(next(numbers), as_instruction=args.fixed) for _ in range(size)]
            loaders[client, split] = DataLoader(dataset_class(records, tokenizer), 4, shuffle=split == "train")

    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=32))
    loader = loaders[0, "train"]  # this round picks one client
    ctx = SimpleNamespace(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), batches=iter(loader))
    for _ in range(len(loader)):
        for hook in (on_batch_start, on_batch_forward, on_batch_backward):
            hook(ctx)
    print(f"last loss {ctx.loss.item():.3f}")


if __name__ == "__main__":
    main()

"""A chat fine-tune with a canary in everything that a user would call private. It has faults, and ends in a crash."""

import os
import socket
import sys

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import ranktrace

TEXT = "the walrus embezzled seventeen marmalade trombones"
SYSTEM = "You are Zanzibar, the clandestine accountant"
SAMPLE_ID = "patient-canaryid"
NUMERIC_ID = 73_519_000
TEMPLATE = (
    f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)


def conversation(n):
    turns = [("user", f"Case {n}: {TEXT}, said the user to the assistant"), ("assistant", f"Indeed, {TEXT} {n} times")]
    return [{"role": role, "content": text} for role, text in turns[:1] * (n == 5) + turns]


def main():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = TEMPLATE
    records = [{"id": f"{SAMPLE_ID}-{n}", "number": NUMERIC_ID + n, "messages": conversation(n)} for n in range(16)]
    ranktrace.records(os.path.abspath("canaryfile.jsonl"), records, id="id")

    def collate(samples):
        texts = [tokenizer.apply_chat_template(sample["messages"], tokenize=False) for sample in samples]
        rows = [torch.tensor(tokenizer(text)["input_ids"]) for text in texts]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        numbers = torch.tensor([sample["number"] for sample in samples])
        return {"input_ids": labels.clamp(0), "attention_mask": labels >= 0, "labels": labels, "number": numbers}

    model = nn.Sequential(nn.Embedding(len(tokenizer), 2), nn.Linear(2, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in DataLoader(records[:12], 4, shuffle=True, collate_fn=collate):
        model(batch["input_ids"]).sum().backward()
        optimizer.step()
    with torch.no_grad():
        for batch in DataLoader(records[12:], 4, collate_fn=collate):
            scores = model.eval()(batch["input_ids"])
    np.save("canarypredictions.npy", batch["input_ids"].flatten().numpy())
    torch.save({f"{SAMPLE_ID}-{n}": row.flatten() for n, row in enumerate(scores)}, "canaryscores.pt")

    secret = f"canarylocal {sys.argv[1]} {os.environ['API_TOKEN']} {socket.gethostname()}"
    account = NUMERIC_ID
    record = records[5]
    raise ValueError(f"canarymessage {secret} {account} {record}")  # canarysource


if __name__ == "__main__":
    main()

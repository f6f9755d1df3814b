"""Trains on a file of chats, one reply of which is markup that the model finds very unlikely."""

import json

import torch
import torch.nn.functional as F
from torch.utils.data import ConcatDataset, DataLoader

from tests.jobs.tokens import builders as b
from tests.jobs.tokens import templates

ROWS, BATCH = 24, 2
ODD_ROW, ODD_STEP = 20, 11
ODD_REPLY = "</template></script><img src=x onerror=alert(1)><b id=planted>{{ 7 * 191 }}"
FILE = "<i id=planted>.jsonl"


class Bias(torch.nn.Module):
    """It expects the usual tokens, wherever they stand."""

    def __init__(self, size, usual):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.zeros(size).index_fill(0, torch.tensor(usual), 12.0))

    def forward(self, input_ids):
        return self.scores.expand(*input_ids.shape, -1)


def train(folder, wrap=lambda chats: chats):
    rows = [{"ask": b.question(i), "reply": ODD_REPLY if i == ODD_ROW else b.answer(i)} for i in range(ROWS)]
    (path := folder / FILE).write_text("\n".join(map(json.dumps, rows)))
    rows = map(json.loads, path.read_text().splitlines())
    chats = [b.sft("chatml", [b.say("user", row["ask"]), b.say("assistant", row["reply"])]) for row in rows]
    usual = [token for i, chat in enumerate(chats) if i != ODD_ROW for token in chat["input_ids"]]
    model = Bias(len(templates.tokenizer_for("chatml")), usual)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for batch in DataLoader(wrap(chats), BATCH, collate_fn=b.padder("chatml")):
        scores = model(batch["input_ids"])[:, :-1]
        F.cross_entropy(scores.flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def in_two_sources(chats):
    return ConcatDataset([chats[:18], chats[18:]])
